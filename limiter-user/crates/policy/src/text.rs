//! Decodes users' files, and makes their text safe to show.

use std::borrow::Cow;

use encoding_rs::{UTF_8, UTF_16BE, UTF_16LE};

pub const BOM: char = '\u{feff}';

/// Decodes UTF-8, UTF-16 or UTF-32, with or without a byte order mark.
///
/// Bytes that are not text become U+FFFD, so a comment in a legacy encoding does no harm.
pub fn decode(bytes: &[u8]) -> Cow<'_, str> {
    let text = match bytes {
        // encoding_rs has no UTF-32, and recognises UTF-16 only by its byte order mark.
        [0xff, 0xfe, 0, 0, ..] | [1..=255, 0, 0, 0, ..] => utf32(bytes, u32::from_le_bytes).into(),
        [0, 0, 0xfe, 0xff, ..] | [0, 0, 0, 1..=255, ..] => utf32(bytes, u32::from_be_bytes).into(),
        [1..=255, 0, ..] => UTF_16LE.decode(bytes).0,
        [0, 1..=255, ..] => UTF_16BE.decode(bytes).0,
        _ => UTF_8.decode(bytes).0,
    };
    // A carriage return that ends a line by itself would let a comment swallow the next line.
    let has_bare_return = text.split('\r').skip(1).any(|after| !after.starts_with('\n'));
    // Converting a file that has a byte order mark can give it a second one.
    if has_bare_return || text.starts_with(BOM) {
        return text.trim_start_matches(BOM).replace("\r\n", "\n").replace('\r', "\n").into();
    }
    text
}

fn utf32(bytes: &[u8], unit: fn([u8; 4]) -> u32) -> String {
    let character = |bytes: &[u8]| char::from_u32(unit(bytes.try_into().ok()?));
    let characters = bytes.chunks(4).map(|it| character(it).unwrap_or(char::REPLACEMENT_CHARACTER));
    characters.skip_while(|&c| c == BOM).collect()
}

/// Returns true if `c` is invisible, or can steer a terminal or reorder the text around it.
pub fn is_hidden(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{ad}' | '\u{61c}' | '\u{200b}' | '\u{200e}' | '\u{200f}' | BOM)
        || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{206f}')
}

/// Returns `text` with control and bidirectional characters spelled out as escapes.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if is_hidden(c) {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

/// Returns at most the first `characters` of `text`, with an ellipsis if it was cut.
pub fn shortened(text: &str, characters: usize) -> Cow<'_, str> {
    match text.char_indices().nth(characters) {
        Some((cut, _)) => format!("{}…", &text[..cut]).into(),
        None => text.into(),
    }
}

pub fn quoted(text: &str) -> String {
    format!("\"{}\"", shortened(text, 64))
}

/// Joins items as "a", "a or b" or "a, b or c".
pub fn series(items: impl IntoIterator<Item = impl ToString>, conjunction: &str) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    match items.split_last() {
        Some((last, rest @ [_, ..])) => format!("{} {conjunction} {last}", rest.join(", ")),
        _ => items.concat(),
    }
}
