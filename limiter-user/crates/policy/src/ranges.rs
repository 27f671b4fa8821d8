//! Stores sets of numbers as sorted ranges that neither overlap nor touch.

/// A number that ranges can be made of.
pub trait Point: Copy + Ord {
    fn successor(self) -> Option<Self>;
}

macro_rules! points {
    ($($number:ty),*) => {$(
        impl Point for $number {
            fn successor(self) -> Option<Self> {
                self.checked_add(1)
            }
        }
    )*};
}
points!(u16, u32, u128);

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Ranges<T>(Vec<(T, T)>);

impl<T: Point> Ranges<T> {
    /// Returns the first and last number of each range, in rising order.
    pub fn spans(&self) -> &[(T, T)] {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, point: T) -> bool {
        self.overlaps(point, point)
    }

    pub fn overlaps(&self, first: T, last: T) -> bool {
        let next = self.0.partition_point(|&(_, high)| high < first);
        self.0.get(next).is_some_and(|&(low, _)| low <= last)
    }

    /// Returns true if every number of `other` is in this set too.
    pub fn covers(&self, other: &Self) -> bool {
        other.0.iter().all(|&(first, last)| {
            let next = self.0.partition_point(|&(_, high)| high < first);
            self.0.get(next).is_some_and(|&(low, high)| low <= first && last <= high)
        })
    }
}

impl<T: Point> FromIterator<(T, T)> for Ranges<T> {
    fn from_iter<I: IntoIterator<Item = (T, T)>>(spans: I) -> Self {
        let mut spans: Vec<_> = spans.into_iter().collect();
        spans.sort_unstable();
        spans.dedup_by(|next, kept| {
            let joins = kept.1.successor().is_none_or(|after| next.0 <= after);
            if joins {
                kept.1 = kept.1.max(next.1);
            }
            joins
        });
        spans.shrink_to_fit();
        Self(spans)
    }
}
