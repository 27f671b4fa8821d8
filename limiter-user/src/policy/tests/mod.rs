//! The policy reader, from text to rules and diagnostics.

use super::*;

const EDGE: &str = r#"# The edge.
[[limit]]
name = "tls-client"
protocol = "tcp"
port = 443
only = "new-connections"
per = "source"
rate = "20/s"
burst = 40

[[allow]]
name = "office"
from = ["192.0.2.0/24", "2001:db8:1::/48"]

[[limit]]
name = "udp-ports"
protocol = "udp"
port = [53, "27000-27050"]
per = "port"
rate = "50k/s"
"#;

#[test]
fn rules_keep_their_order_and_lines() {
    let policy: Policy = EDGE.parse().unwrap();
    let said = policy.rules.iter().map(|it| format!("{} {}: {}", it.line, it.name, it.describe()));
    assert_eq!(
        said.collect::<Vec<_>>(),
        [
            "2 tls-client: TCP to port 443, new connections only: \
             each source (/32, /64) may send 20 packets/s, in bursts of 40",
            "11 office: traffic from 192.0.2.0/24 or 2001:db8:1::/48: always allowed",
            "15 udp-ports: UDP to ports 53 or 27000-27050: \
             each port may receive 50k packets/s, in bursts of 50000",
        ]
    );
}
