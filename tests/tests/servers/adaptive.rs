//! Adaptive rates, driven by a health probe or by CPU pressure.

use std::{
    hint,
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use limiter_lab::{Flood, packet::udp};
use limiter_tests::{
    daemon::{Instance, Stop, wait_until},
    scene::{cpus, rules::limit},
};
use nix::sys::signal::Signal;

#[derive(Clone, Copy)]
enum Health {
    Healthy,
    Failing,
    /// The service accepts connections and never answers.
    Hung,
}

/// A service on the host's loopback, which ends at the first connection after this is dropped.
struct Service(Arc<Mutex<Health>>);

impl Service {
    fn start(host: &Instance, health: Health) -> Self {
        let listener =
            host.wire.host.namespace.run(|| TcpListener::bind("127.0.0.1:8080")).unwrap();
        let health = Arc::new(Mutex::new(health));
        let shared = Arc::downgrade(&health);
        thread::spawn(move || {
            for mut client in listener.incoming().flatten() {
                let Some(health) = shared.upgrade().map(|it| *it.lock().unwrap()) else { return };
                let mut lines = BufReader::new(&client).lines().map_while(Result::ok);
                let asked = lines.next().is_some_and(|line| line == "GET /health?deep HTTP/1.1");
                lines.find(String::is_empty);
                let status = match health {
                    Health::Healthy if asked => 200,
                    Health::Hung => lines.count(),
                    _ => 503,
                };
                // The body never comes, and the probe must not wait for it.
                let _ = write!(client, "HTTP/1.1 {status} X\r\nContent-Length: 9\r\n\r\n");
            }
        });
        Self(health)
    }

    fn set(&self, health: Health) {
        *self.0.lock().unwrap() = health;
    }
}

fn probed(floor: &str, interval: &str) -> String {
    let probe = "probe = 'http://127.0.0.1:8080/health?deep'";
    format!(
        "adaptive = {{ floor = '{floor}', {probe}, latency = '100ms', interval = '{interval}' }}"
    )
}

fn policy(adaptive: &str) -> String {
    limit(
        "udp",
        &format!("protocol = 'udp'; per = 'total'; rate = '1000/s'; burst = 10; {adaptive}"),
    )
}

fn rate(host: &Instance) -> f64 {
    host.status().0["adaptive"][0]["rate"].as_f64().unwrap().round()
}

#[test]
fn errors_lower_the_rate_in_the_kernel_and_health_raises_it_again() {
    let host = Instance::new();
    let service = Service::start(&host, Health::Failing);
    let daemon = host.enforce(&policy(&probed("250/s", "100ms")));
    daemon.await_log("is lowering its rate: its probe");
    wait_until("the rate is at its floor", || rate(&host) == 250.0);
    assert!(host.limiter("status").success().contains("between 250/s and 1k/s, and is at"));

    // If the daemon gets no CPU for a second, the kernel goes back to the ceiling, so this may need
    // another try.
    wait_until("the floor holds a flood", || {
        let (start, before) = (Instant::now(), host.status());
        host.under_flood(Flood::of(&udp()), || thread::sleep(Duration::from_millis(600)));
        let after = host.status();
        let [sent, dropped] =
            ["matched", "dropped"].map(|it| after.rule("udp", it) - before.rule("udp", it));
        let most = 11.0 + 250.0 * start.elapsed().as_secs_f64();
        sent > 1000 && (20.0..=most).contains(&((sent - dropped) as f64))
    });

    service.set(Health::Healthy);
    daemon.await_log("is back at its full rate");
}

#[test]
fn a_lowered_rate_survives_a_reload_but_not_the_daemons_death() {
    let host = Instance::new();
    let _service = Service::start(&host, Health::Hung);
    // The kernel holds a rate for ten intervals, and no renewal comes while a reload lasts.
    let policy = policy(&probed("900/s", "500ms"));
    let daemon = host.enforce(&policy);
    daemon.await_log("gives no answer in 200ms");
    wait_until("the rate is at its floor", || rate(&host) == 900.0);
    host.reload(&(policy.clone() + &limit("other", "per = 'total'; rate = '1M/s'")), "").success();
    assert_eq!(rate(&host), 900.0);

    daemon.stop(Signal::SIGKILL);
    wait_until("the kernel is back at the ceiling", || rate(&host) == 1000.0);
    assert!(host.send(&udp(), 100) >= 10);
}

#[test]
fn a_request_rule_adapts_too() {
    let host = Instance::new();
    let service = Service::start(&host, Health::Failing);
    let adaptive = probed("800/s", "100ms");
    let policy = format!("[[request]]\nname = 'api'\nper = 'total'\nrate = '1000/s'\n{adaptive}");
    let _daemon = host.enforce_with(&policy, "--requests 127.0.0.1:9470 --metrics 127.0.0.1:9469");
    wait_until("the rate is at its floor", || rate(&host) == 800.0);
    let mut curl = host.command("curl");
    let page = host
        .spawn_command(curl.args(["-s", "--noproxy", "*", "127.0.0.1:9469/metrics"]))
        .wait()
        .success();
    assert!(page.contains("limiter_adaptive_rate{rule=\"api\",level=\"current\"} 800"), "{page}");
    service.set(Health::Healthy);
    wait_until("the rate is at its ceiling", || rate(&host) == 1000.0);
}

#[test]
fn a_rule_that_stops_adapting_is_back_at_its_rate() {
    let host = Instance::new();
    let _service = Service::start(&host, Health::Failing);
    let plain = "[[request]]\nname = 'api'\nper = 'total'\nrate = '1000/s'\n";
    let adapting = format!("{plain}{}", probed("800/s", "100ms"));
    let _daemon = host.enforce_with(&adapting, "--requests 127.0.0.1:9470");
    wait_until("the rate is at its floor", || rate(&host) == 800.0);
    // A new program takes long enough to load that a renewal waits behind it.
    let slow = limit("log", "per = 'source'; rate = '5/s'; algorithm = 'sliding-log'");
    host.reload(&format!("{plain}{slow}"), "").success();
    host.limiter("enable").success();
    let reply = host.connect("127.0.0.1:9470").check("192.0.2.1", "/", &[]);
    assert_eq!(reply.header("ratelimit-policy"), "\"api\";q=1000;w=1");
}

#[test]
fn cpu_pressure_lowers_the_rate() {
    let host = Instance::new();
    let adaptive = "adaptive = { floor = '900/s', cpu-pressure = '5%', interval = '100ms' }";
    let daemon = host.enforce(&policy(adaptive));
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        let _done = Stop(&done);
        for _ in 0..2 * cpus() {
            scope.spawn(|| {
                while !done.load(Relaxed) {
                    hint::spin_loop();
                }
            });
        }
        daemon.await_log("is lowering its rate: the CPU pressure is");
        wait_until("the rate is at its floor", || rate(&host) == 900.0);
    });
}
