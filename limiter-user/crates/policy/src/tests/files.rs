//! Tests reading policies from disk, as editors save them.

use std::fs::{self, File};

use nix::sys::stat::Mode as Permissions;

use super::*;

/// Returns `text` in each encoding and with each line ending.
pub fn as_saved(text: &str) -> Vec<Vec<u8>> {
    let marked = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    vec![
        text.into(),
        text.trim_end().into(),
        text.replace('\n', "\r").into(),
        text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        marked.chars().flat_map(|c| u32::from(c).to_le_bytes()).collect(),
        text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        text.chars().flat_map(|c| u32::from(c).to_be_bytes()).collect(),
        format!("\u{feff}{marked}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.into(),
    ]
}

#[test]
fn a_policy_reads_the_same_however_it_was_saved() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let latin1_comment = [EDGE.as_bytes(), b"# caf\xe9\n"].concat();
    for bytes in as_saved(EDGE).into_iter().chain([latin1_comment]) {
        fs::write(&file, bytes).unwrap();
        assert_eq!(Bundle::read(&file).map(|(policy, _)| policy), EDGE.parse());
    }
}

#[test]
fn a_bundle_outlives_its_files() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("edge.toml");
    fs::write(&path, "[[deny]]\nname = 'a'\nfrom = [{ file = 'drop.txt' }, '::1']").unwrap();
    fs::write(directory.path().join("drop.txt"), "192.0.2.1").unwrap();
    let (policy, bundle) = Bundle::read(&path).unwrap();
    directory.close().unwrap();

    assert_eq!(policy.rules[0].describe(), "traffic from drop.txt or ::1: denied");
    assert!(policy.rules[0].matches.from.as_ref().unwrap().contains([192, 0, 2, 1].into()));
    assert_eq!(bundle.parse(), Ok(policy));
}

#[test]
fn only_a_regular_file_of_bounded_size_is_read() {
    let directory = tempfile::tempdir().unwrap();
    let path = |name| directory.path().join(name);
    nix::unistd::mkfifo(&path("pipe"), Permissions::S_IRWXU).unwrap();
    File::create(path("huge")).unwrap().set_len(1 << 30).unwrap();
    for (name, words) in [
        ("pipe", "a pipe"),
        ("/dev/zero", "a device"),
        (".", "a directory"),
        ("huge", "larger than"),
        ("absent", "check the path"),
    ] {
        let error = Bundle::read(path(name)).unwrap_err();
        assert!(error.to_string().contains(words) && error.line().is_none(), "{error}");

        fs::write(path("edge.toml"), format!("[[deny]]\nname = 'a'\nto.file = '{name}'")).unwrap();
        let error = Bundle::read(path("edge.toml")).unwrap_err();
        assert!(error.to_string().contains(words) && error.line() == Some(3), "{error}");
    }
}
