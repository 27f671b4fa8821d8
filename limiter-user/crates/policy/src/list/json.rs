//! Reads lists in JSON: Spamhaus's one record a line, and the range documents of AWS and Google.

use serde::Deserialize;

use super::{MAX_ENTRIES, too_many_entries};
use crate::{Error, Mistake, Prefix, address::Entries, error::Source, text::shortened};

const FORMATS: &str =
    "use Spamhaus's JSON lines, the ranges of AWS or Google, or one prefix a line";

/// A top-level object of any of the formats.
#[derive(Deserialize)]
struct Record {
    cidr: Option<Prefix>,
    #[serde(rename = "type")]
    kind: Option<String>,
    prefixes: Option<Vec<Range>>,
    ipv6_prefixes: Option<Vec<Range>>,
}

#[derive(Deserialize)]
struct Range {
    #[serde(alias = "ipv6_prefix", alias = "ipv4Prefix", alias = "ipv6Prefix")]
    ip_prefix: Prefix,
}

pub(crate) fn read(source: Source<'_>) -> Result<Entries, Error> {
    let mut entries = Entries::default();
    let mut records = serde_json::Deserializer::from_str(source.text).into_iter();
    while let Some(record) = records.next() {
        let Record { cidr, kind, prefixes, ipv6_prefixes } =
            record.map_err(|error| syntax_error(source, &error))?;
        let at_record =
            |mistake| source.error_at_line(source.line_of(records.byte_offset()), mistake);
        let has_addresses = cidr.is_some() || prefixes.is_some() || ipv6_prefixes.is_some();
        if !has_addresses && kind.as_deref() != Some("metadata") {
            return Err(at_record(Mistake::new("this JSON object holds no addresses", FORMATS)));
        }
        let ranges = prefixes.into_iter().chain(ipv6_prefixes).flatten();
        for prefix in cidr.into_iter().chain(ranges.map(|range| range.ip_prefix)) {
            entries.push(prefix);
        }
        if entries.len() > MAX_ENTRIES {
            return Err(at_record(too_many_entries()));
        }
    }
    Ok(entries)
}

fn syntax_error(source: Source<'_>, error: &serde_json::Error) -> Error {
    let mistake = if error.is_eof() {
        Mistake::new("the list ends in the middle of a JSON object", "fetch it again")
    } else {
        let message = error.to_string();
        let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
        let cause = shortened(cause, 120);
        Mistake::new(format!("cannot read the list as JSON: {cause}"), FORMATS)
    };
    let lines_before = source.text.split_inclusive('\n').take(error.line().saturating_sub(1));
    let offset = lines_before.map(str::len).sum::<usize>() + error.column().saturating_sub(1);
    source.error_at(offset..offset + 1, mistake)
}
