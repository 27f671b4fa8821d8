//! Reads lists of one entry a line: addresses, prefixes, ranges, DShield's format and `ipset save`.

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv4Addr},
};

use super::{MAX_ENTRIES, too_many_entries};
use crate::{
    Error, Mistake, Prefix,
    address::Entries,
    error::Source,
    text::{BOM, quoted},
};

pub(crate) fn read(source: Source<'_>) -> Result<Entries, Error> {
    let mut reader = Reader::default();
    for (index, line) in source.text.lines().enumerate() {
        reader.line(line).map_err(|mistake| source.error_at_line(index + 1, mistake))?;
    }
    Ok(reader.entries)
}

#[derive(Default)]
struct Reader<'a> {
    entries: Entries,
    /// The ipsets created with `netmask`, whose entries each stand for a network of that length.
    netmasks: HashMap<&'a str, u8>,
}

impl<'a> Reader<'a> {
    fn line(&mut self, whole: &'a str) -> Result<(), Mistake> {
        // Files joined with `cat` keep their byte order marks.
        let line = whole.trim_start_matches(BOM);
        let line =
            &line[..line.bytes().position(|it| it == b'#' || it == b';').unwrap_or(line.len())];
        // A spreadsheet may put each column in quotes.
        let columns = line.split(|c: char| c.is_whitespace() || c == ',');
        let mut columns = columns.map(|it| it.trim_matches('"')).filter(|it| !it.is_empty());
        match (columns.next(), columns.next()) {
            (None, _) => {}
            // DShield heads its columns with a line that is not a comment.
            (Some(first), Some(second))
                if first.eq_ignore_ascii_case("start") && second.eq_ignore_ascii_case("end") => {}
            (Some("create"), Some(set)) => self.ipset_create(set, columns)?,
            (Some("add"), Some(set)) => {
                let entry = line.split_whitespace().nth(2).unwrap_or_default();
                self.ipset_add(set, entry, whole)?;
            }
            (Some(first), None) => self.entry(first)?,
            (Some(first), Some(second)) => self.columns(first, second, columns.next())?,
        }
        if self.entries.len() > MAX_ENTRIES { Err(too_many_entries()) } else { Ok(()) }
    }

    /// Reads an address, a prefix or `low-high`.
    fn entry(&mut self, text: &str) -> Result<(), Mistake> {
        match text.parse() {
            Ok(prefix) => {
                self.entries.push(prefix);
                Ok(())
            }
            Err(mistake) => {
                let (first, last) = text.split_once('-').unwrap_or((text, text));
                let (first, last) = address(first).zip(address(last)).ok_or(mistake)?;
                self.entries.push_range(first, last)
            }
        }
    }

    /// Reads a line of several columns. Later columns are remarks, unless they could change which
    /// addresses the line means.
    fn columns(&mut self, first: &str, second: &str, third: Option<&str>) -> Result<(), Mistake> {
        let numeric = |text: &str| text.starts_with(|c: char| c.is_ascii_digit());
        let like_address = |text: &str| numeric(text) && text.matches('.').count() >= 3;
        let range_end = match second.strip_prefix('-') {
            Some("") => third,
            _ if first.ends_with('-') => Some(second),
            joined => joined,
        };
        if let Some(last) = range_end.filter(|it| like_address(it) || address(it).is_some()) {
            return self.entry(&format!("{}-{last}", first.trim_end_matches('-')));
        }
        let length = if second == "/" { third } else { second.strip_prefix('/') };
        if let Some(length) = length.filter(|it| numeric(it)) {
            return self.entry(&format!("{first}/{length}"));
        }
        if !like_address(second) && !is_prefix(second) {
            return self.entry(first);
        }
        // Only the two ends of a network are surely a start and an end. Reading any two addresses
        // as a range could deny half the internet.
        match (address(first), address(second)) {
            (Some(first), Some(last)) if bound_a_network(first, last) => {
                self.entries.push_range(first, last)
            }
            _ => Err(Mistake::new(
                format!(
                    "{} and {} are not the two ends of a network",
                    quoted(first),
                    quoted(second)
                ),
                "put each on a line of its own, or join them with \"-\" for a range",
            )),
        }
    }

    fn ipset_create(
        &mut self,
        set: &'a str,
        options: impl Iterator<Item = &'a str>,
    ) -> Result<(), Mistake> {
        if let Some(netmask) = options.skip_while(|&it| it != "netmask" && it != "bitmask").nth(1) {
            let length = netmask.parse().map_err(|_| {
                let message = format!("the set's mask {} is not a prefix length", quoted(netmask));
                Mistake::new(message, "save the addresses as a hash:net set")
            })?;
            self.netmasks.insert(set, length);
        }
        Ok(())
    }

    fn ipset_add(&mut self, set: &str, entry: &str, line: &str) -> Result<(), Mistake> {
        if entry.contains(',') {
            return Err(Mistake::new(
                format!("the ipset entry {} holds more than an address", quoted(entry)),
                "save a hash:ip or hash:net set, and put ports in the rule",
            ));
        }
        if has_nomatch(line) {
            return Err(Mistake::new(
                "a list cannot hold a \"nomatch\" exception",
                "move the entry to the rule's \"except-from\"",
            ));
        }
        match self.netmasks.get(set) {
            Some(length) if !entry.contains('/') => self.entry(&format!("{entry}/{length}")),
            _ => self.entry(entry),
        }
    }
}

/// Returns true if `nomatch` is among an ipset entry's options, outside its quoted comment.
fn has_nomatch(line: &str) -> bool {
    line.split('"').step_by(2).flat_map(str::split_whitespace).any(|word| word == "nomatch")
}

fn is_prefix(text: &str) -> bool {
    text.contains(':') && text.parse::<Prefix>().is_ok()
}

fn address(text: &str) -> Option<IpAddr> {
    text.parse().ok().or_else(|| zero_padded(text).map(IpAddr::V4))
}

/// Reads `192.000.002.001`. With fewer digits a leading zero could mean octal, and is refused.
fn zero_padded(text: &str) -> Option<Ipv4Addr> {
    let octet = |digits: &str| digits.parse().ok().filter(|_| digits.len() == 3);
    let octets: Vec<u8> = text.splitn(4, '.').map(octet).collect::<Option<_>>()?;
    <[u8; 4]>::try_from(octets).ok().map(Ipv4Addr::from)
}

fn bound_a_network(first: IpAddr, last: IpAddr) -> bool {
    let (first, last) = match (first, last) {
        (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits().into(), b.to_bits().into()),
        (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits(), b.to_bits()),
        _ => return false,
    };
    let host_bits: u128 = first ^ last;
    host_bits & host_bits.wrapping_add(1) == 0 && first & host_bits == 0
}
