//! Reads decimal numbers without rounding.

use super::Mistake;
use super::text::quoted;

/// With no more digits than this, a number times any unit fits in 128 bits.
const MAX_DIGITS: usize = 21;

/// A fraction in its lowest terms.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Fraction {
    pub numerator: u128,
    pub denominator: u128,
}

impl Fraction {
    fn new(numerator: u128, denominator: u128) -> Self {
        let (mut common, mut rest) = (numerator, denominator);
        while rest != 0 {
            (common, rest) = (rest, common % rest);
        }
        Self { numerator: numerator / common, denominator: denominator / common }
    }

    pub fn scaled(self, factor: u128, divisor: u128) -> Self {
        Self::new(self.numerator * factor, self.denominator * divisor)
    }
}

/// Splits `text` into the number that it starts with and the rest.
pub(crate) fn split(text: &str) -> Result<(Fraction, &str), Mistake> {
    let start = text.trim_start();
    let rest = start.trim_start_matches(|c: char| c.is_ascii_digit() || ".,_".contains(c));
    let number = start[..start.len() - rest.len()].replace('_', "");
    let (whole, places) = number.split_once('.').unwrap_or((&number, ""));
    let digits = [whole, places].concat();
    if digits.len() > MAX_DIGITS {
        return Err(too_many_digits(text));
    }
    let numerator = digits.parse().map_err(|_| {
        Mistake::new(
            format!("{} does not start with a number", quoted(text)),
            "write one like 20 or 1.5, with no sign and no commas",
        )
    })?;
    Ok((Fraction::new(numerator, 10u128.pow(places.len() as u32)), rest))
}

pub(crate) fn too_many_digits(text: &str) -> Mistake {
    Mistake::new(
        format!("{} has too many digits", quoted(text)),
        "write a smaller or rounder number",
    )
}
