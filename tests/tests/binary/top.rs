//! Live monitoring: sampling, `top` as reports and on a real terminal, and many readers of `drops`.

use std::{
    fs,
    os::{fd::AsRawFd, unix::fs::OpenOptionsExt},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use limiter_common::abi::{Action, Sample};
use limiter_host::kernel::Pins;
use limiter_lab::{Flood, cpus, output_of, packet::udp, pin_to_cpu};
use limiter_tests::daemon::{
    Instance, PATIENCE, Running, Stop, await_blocked_write, binary, wait_until,
};
use nix::{
    sys::signal::{
        Signal::{SIGCONT, SIGHUP, SIGKILL, SIGSTOP, SIGTERM},
        kill,
    },
    unistd::Pid,
};
use serde_json::Value;

use crate::TEN_PER_SOURCE;

const DENY_DNS: &str = "[[deny]]\nname = 'dns'\nprotocol = 'udp'\nport = 53\n";

/// Sends each flood's number of packets in turn, over and over, while `scene` runs.
fn during<T>(host: &Instance, mix: &[(Flood, u64)], scene: impl FnOnce() -> T) -> T {
    let (stop, start) = (AtomicBool::new(false), std::time::Instant::now());
    let open = mix.iter().map(|(flood, count)| (flood.open(&host.wire.peer).unwrap(), *count));
    let mut senders: Vec<_> = open.collect();
    thread::scope(|scope| {
        scope.spawn(|| {
            while !stop.load(Relaxed) && start.elapsed() < PATIENCE {
                for (sender, count) in &mut senders {
                    sender.send(*count).unwrap();
                }
            }
        });
        let _stop = Stop(&stop);
        scene()
    })
}

/// Returns the share of a ranking's packets that have `key`, or with `None` the scattered share.
fn share(ranking: &Value, key: Option<&str>) -> f64 {
    let packets = |entry: &Value| entry["packets"].as_f64().unwrap();
    let top = ranking["top"].as_array().unwrap();
    let scattered = packets(&ranking["scattered"]);
    let total = top.iter().map(packets).sum::<f64>() + packets(&ranking["others"]) + scattered;
    let named = |key| top.iter().find(|entry| entry["key"] == key).map_or(0.0, packets);
    key.map_or(scattered, named) / total
}

#[track_caller]
fn assert_share(ranking: &Value, key: Option<&str>, expected: f64) {
    let found = share(ranking, key);
    assert!((found - expected).abs() < 0.1, "{key:?} has {found}, not {expected}, of {ranking}");
}

#[test]
fn the_first_packet_after_a_pause_is_not_blamed_for_the_burst_before_it() {
    let host = Instance::new();
    let _daemon = host.enforce(DENY_DNS);
    let mut reader = Pins::at(host.pin_dir()).sample_reader().unwrap();
    let mut weights = [0; 2];
    let mut senders = [0, 1]
        .map(|port| Flood::of(&udp().port(53).source_port(port)).open(&host.wire.peer).unwrap());
    host.wire.peer.namespace.run(|| {
        pin_to_cpu(cpus().unwrap()[0]).unwrap();
        for _ in 0..100 {
            senders[0].send(1).unwrap();
            senders[1].send(999).unwrap();
            // This pause is what is being tested. It must be longer than any scheduler tick.
            std::thread::sleep(std::time::Duration::from_millis(25));
            let dropped = |sample: &Sample| sample.verdict().action == Action::Drop;
            for sample in reader.read().into_iter().filter(dropped) {
                weights[usize::from(sample.packet.source_port())] += sample.weight;
            }
        }
    });
    assert_eq!(weights[0], 100);
    assert!((90_000..=99_900).contains(&weights[1]), "{weights:?}");
}

#[test]
fn top_finds_known_shares_of_dropped_and_of_unmatched_traffic() {
    let host = Instance::new();
    let _daemon = host.enforce_with(DENY_DNS, "--group 65534");
    let mix = [
        (Flood::of(&udp().from("203.0.113.9").port(53).source_port(123).length(468)), 30),
        (Flood::of(&udp().from("2001:db8:7:7::1").port(53).source_port(5).length(100)), 10),
        (Flood::of(&udp().from("192.0.2.1").port(9).length(64)), 10),
    ];
    let arguments = "top --json --count 1 --interval 2s";
    let reports = during(&host, &mix, || {
        [host.spawn(arguments), host.spawn_as_member(65534, arguments)].map(|top| top.wait().json())
    });
    for report in reports {
        let heaviest = &report["heaviest"];
        let dropped = &heaviest["dropped"];
        assert_share(&dropped["sources"], Some("203.0.113.9"), 0.75);
        assert_share(&dropped["sources"], Some("2001:db8:7:7::/64"), 0.25);
        assert_share(&dropped["prefixes"], Some("203.0.113.0/24"), 0.75);
        assert_share(&dropped["ports"], Some("udp/53"), 1.0);
        assert_share(&dropped["source_ports"], Some("udp/123"), 0.75);
        assert_share(&dropped["lengths"], Some("468"), 0.75);
        assert_share(&heaviest["passed"]["sources"], Some("192.0.2.1"), 1.0);
        assert_share(&heaviest["all"]["ports"], Some("udp/9"), 0.2);
        assert!(report["seconds"].as_f64().unwrap() >= 2.0);
    }
}

#[test]
fn top_calls_forged_sources_scattered_and_finds_the_real_one_among_them() {
    let host = Instance::new();
    let _daemon = host.enforce(DENY_DNS);
    let query = udp().from("203.0.113.9").port(53);
    let mix = [(Flood::of(&query).random_sources(1), 40), (Flood::of(&query), 10)];
    let [json, text] = during(&host, &mix, || {
        ["--json", ""]
            .map(|form| host.spawn(&format!("top --count 1 --interval 2s {form}")))
            .map(Running::wait)
    });
    let sources = &json.json()["heaviest"]["dropped"]["sources"];
    assert_eq!(sources["top"].as_array().unwrap().len(), 1, "{sources}");
    assert_share(sources, Some("203.0.113.9"), 0.2);
    assert_share(sources, None, 0.8);
    let text = text.success();
    assert!(
        text.contains("(scattered)") && text.contains("udp/53") && !text.contains('\x1b'),
        "{text}"
    );
}

/// A tmux server of the test's own, with a shell that outlives `top`.
struct Terminal<'a> {
    host: &'a Instance,
    _server: Running,
}

impl<'a> Terminal<'a> {
    fn with_top(host: &'a Instance) -> Self {
        let socket = host.directory().join("tmux");
        let _ = fs::remove_file(&socket);
        let mut server = host.command("tmux");
        let server = host.spawn_command(server.args(["-S", "./tmux", "-f", "/dev/null", "-D"]));
        wait_until("tmux listens", || std::os::unix::net::UnixStream::connect(&socket).is_ok());
        let script = r#"
            before=$(stty -g)
            sh -c 'echo $$ > top.pid; exec "$0" top --interval 200ms' "$1"
            echo "exit $? $([ "$(stty -g)" = "$before" ] && echo restored)"
            read line"#;
        host.write("top.sh", script);
        let terminal = Self { host, _server: server };
        terminal.tmux(&format!("new-session -d -x 110 -y 32 sh top.sh {}", binary().display()));
        terminal.shows("Heaviest of all");
        terminal
    }

    fn tmux(&self, arguments: &str) -> String {
        let mut command = self.host.command("tmux");
        output_of(command.args(["-N", "-S", "./tmux"]).args(arguments.split(' '))).unwrap()
    }

    fn has(&self, words: &str) -> bool {
        self.tmux("capture-pane -p").contains(words)
    }

    #[track_caller]
    fn shows(&self, words: &str) {
        wait_until(&format!("the screen shows {words}"), || self.has(words));
    }

    #[track_caller]
    fn is_restored(&self) {
        self.shows("exit 0 restored");
        assert_eq!(self.tmux("display -p #{alternate_on}#{cursor_flag}").trim(), "01");
    }
}

#[test]
fn the_screen_follows_keys_resizes_changes_and_the_daemons_death() {
    let host = Instance::new();
    let daemon = host.enforce(DENY_DNS);
    let terminal = Terminal::with_top(&host);
    during(&host, &[(Flood::of(&udp().from("203.0.113.9").port(53)), 10)], || {
        terminal.tmux("send-keys Tab");
        // The sender may not have run during the interval that the pause freezes.
        wait_until("the screen is paused on the flood", || {
            terminal.shows("203.0.113.0/24");
            terminal.tmux("send-keys Space");
            terminal.shows("PAUSED");
            let caught = terminal.has("203.0.113.0/24");
            if !caught {
                terminal.tmux("send-keys Space");
                wait_until("the screen moves again", || !terminal.has("PAUSED"));
            }
            caught
        });
    });
    terminal.shows("Heaviest of dropped");
    terminal.tmux("resize-window -x 3 -y 2");
    terminal.tmux("resize-window -x 80 -y 24");
    terminal.shows("203.0.113.0/24");
    terminal.tmux("send-keys Space");

    host.write("policy.toml", DENY_DNS.replace("'dns'", "'renamed'"));
    for (command, words) in [
        ("reload --confirm-within 10m", "UNCONFIRMED"),
        ("confirm", "renamed"),
        ("disable", "DISABLED"),
    ] {
        host.limiter(command).success();
        terminal.shows(words);
    }
    daemon.stop(SIGKILL);
    terminal.shows("no daemon");
    host.limiter("detach").success();
    terminal.shows("NO DATA");
    let _daemon = host.enforce_with(DENY_DNS, "--shadow");
    terminal.shows("SHADOW");
    terminal.tmux("send-keys q");
    terminal.is_restored();
}

#[test]
fn the_terminal_is_restored_after_a_signal() {
    let host = Instance::new();
    let _daemon = host.enforce(DENY_DNS);
    for signal in [None, Some(SIGTERM), Some(SIGHUP)] {
        let terminal = Terminal::with_top(&host);
        let id = fs::read_to_string(host.directory().join("top.pid")).unwrap();
        match signal {
            Some(signal) => kill(Pid::from_raw(id.trim().parse().unwrap()), signal).unwrap(),
            None => drop(terminal.tmux("send-keys C-c")),
        }
        terminal.is_restored();
    }
}

#[test]
#[allow(unsafe_code)]
fn sigterm_ends_top_on_a_terminal_that_accepts_no_output() {
    let host = Instance::new();
    let _daemon = host.enforce(DENY_DNS);
    let terminal = Terminal::with_top(&host);
    let id = fs::read_to_string(host.directory().join("top.pid")).unwrap().trim().parse().unwrap();
    let mut options = fs::File::options();
    let path = terminal.tmux("display -p #{pane_tty}");
    let tty = options.write(true).custom_flags(libc::O_NOCTTY).open(path.trim()).unwrap();
    // SAFETY: the call takes no pointer.
    assert_eq!(unsafe { libc::tcflow(tty.as_raw_fd(), libc::TCOOFF) }, 0);
    await_blocked_write(id);
    let id = Pid::from_raw(id as i32);
    kill(id, SIGTERM).unwrap();
    wait_until("top has ended", || kill(id, None).is_err());
}

#[test]
fn every_reader_of_drops_sees_every_drop_though_one_is_stopped() {
    let host = Instance::new();
    let _daemon = host.enforce_with(TEN_PER_SOURCE, "--group 65534");
    let arguments = "drops --json --interval 100ms";
    let start = |index| {
        if index % 2 == 0 { host.spawn_as_member(65534, arguments) } else { host.spawn(arguments) }
    };
    let mut readers: Vec<_> = (0..12).map(start).collect();
    wait_until("all have begun", || readers.iter().all(|reader| !reader.stdout().is_empty()));
    let seen = |reader: &Running| -> u64 {
        let text = reader.stdout();
        let reports = text.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        reports.map(|report| report["rules"][0]["dropped"].as_u64().unwrap()).sum()
    };

    readers[0].signal(SIGSTOP);
    assert_eq!(host.send(&udp(), 1000), 10);
    host.limiter("reload").success();
    wait_until("the others see it", || readers[1..].iter().all(|reader| seen(reader) == 990));
    readers[0].signal(SIGCONT);
    wait_until("it catches up", || seen(&readers[0]) == 990);
}
