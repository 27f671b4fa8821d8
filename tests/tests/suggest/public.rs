//! Tests the suggestions for the public captures.

use limiter_tests::public;

use crate::traffic::{Suggested, run};

#[test]
#[cfg_attr(not(public_data), ignore = "needs ../shared/data")]
fn every_public_capture_gets_a_clean_policy_that_drops_none_of_it() {
    let captures = public::captures();
    let mut checked = 0;
    for capture in &captures {
        let output = run(capture, "");
        let complaint = String::from_utf8(output.stderr).unwrap();
        let candidates = complaint.lines().filter_map(|line| line.strip_prefix("  --host "));
        let mut tries: Vec<_> =
            candidates.map(|line| format!("--host {}", line.split(' ').next().unwrap())).collect();
        tries.extend(output.status.success().then(String::new));
        let excused = ["no IP packet", "link type", "only broadcasts"];
        let excused = excused.iter().any(|cause| complaint.contains(cause));
        assert!(!tries.is_empty() || excused, "{}: {complaint}", capture.display());
        checked += usize::from(!tries.is_empty());
        for arguments in tries {
            Suggested::checked(capture, &format!("--headroom 1 {arguments}"));
        }
    }
    assert!(checked >= 40, "only {checked} captures got a policy");
    for (capture, service) in [("tcpdump-ssh.pcap", "tcp/22"), ("tcpdump-dns_tcp.pcap", "tcp/53")] {
        assert_eq!(
            Suggested::checked(&captures[0].with_file_name(capture), "").services(),
            [service]
        );
    }
}
