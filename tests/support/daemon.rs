//! A running `queuepace run`, and the result of a command that ends.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::process::{Child, Command};

use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::{PASSWORD, block_on, http, promptly, send_signal, wait_for};

#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    #[track_caller]
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Self {
            code: output.status.code(),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }

    pub fn text(&self) -> String {
        format!("{}{}", self.stdout, self.stderr)
    }
}

/// One pool of `GET /api/v1/pools`. Times are in seconds.
#[derive(Clone, Debug, Deserialize)]
pub struct Pool {
    pub name: String,
    pub desired: Option<u32>,
    pub workers: Workers,
    pub backlog: Option<f64>,
    pub ready: Option<f64>,
    pub in_flight: Option<f64>,
    pub oldest_age: Option<f64>,
    pub service_time: Option<f64>,
    pub startup_time: Option<f64>,
    pub arrival_rate: Option<f64>,
    pub completion_rate: Option<f64>,
    pub critical_time: Option<CriticalTime>,
    pub profile: String,
    pub sla: Option<String>,
    pub reasons: Vec<String>,
    pub warnings: Vec<String>,
}

/// All 0 until the engine has listed the workers; the pool's `desired` is `None` until then.
#[derive(Clone, Debug, Deserialize)]
pub struct Workers {
    #[serde(deserialize_with = "or_zero")]
    pub running: u32,
    #[serde(deserialize_with = "or_zero")]
    pub starting: u32,
    #[serde(deserialize_with = "or_zero")]
    pub draining: u32,
}

fn or_zero<'de, D: Deserializer<'de>>(count: D) -> Result<u32, D::Error> {
    Option::deserialize(count).map(Option::unwrap_or_default)
}

#[derive(Clone, Debug, Deserialize)]
pub struct CriticalTime {
    pub p50: Option<f64>,
    pub p95: Option<f64>,
    pub p99: Option<f64>,
    pub source: Option<String>,
}

impl Pool {
    pub fn p95(&self) -> Option<f64> {
        self.critical_time.as_ref()?.p95
    }

    /// Whether the desired count is known and no higher than `limit`.
    pub fn desires_at_most(&self, limit: u32) -> bool {
        self.desired.is_some_and(|desired| desired <= limit)
    }

    /// Whether the desired count is known and no lower than `limit`.
    pub fn desires_at_least(&self, limit: u32) -> bool {
        self.desired.is_some_and(|desired| desired >= limit)
    }

    /// Whether a reason for the desired count has these words.
    pub fn has_reason(&self, words: &str) -> bool {
        self.reasons.iter().any(|reason| reason.contains(words))
    }

    /// Whether a warning has these words, in any case.
    pub fn warns(&self, words: &str) -> bool {
        self.warnings.iter().any(|warning| warning.to_lowercase().contains(&words.to_lowercase()))
    }
}

/// Killed when dropped. If the test has failed by then, its last state and its log are printed.
pub struct Daemon {
    pub url: String,
    process: Child,
    log: PathBuf,
}

impl Daemon {
    pub(super) fn start(mut command: Command, log: PathBuf) -> Self {
        // A loopback address of its own, so that nothing takes the port before it listens.
        let [b, c, d] = [(); 3].map(|()| rand::random_range(1..255));
        let address = SocketAddr::from((Ipv4Addr::new(127, b, c, d), 0));
        let address = TcpListener::bind(address).unwrap().local_addr().unwrap();
        let file = File::create(&log).unwrap();
        command.env("QUEUEPACE_LISTEN", address.to_string());
        let process = command.stdout(file.try_clone().unwrap()).stderr(file).spawn().unwrap();
        let mut daemon = Self { url: format!("http://{address}"), process, log };
        promptly("queuepace listens", || {
            assert!(daemon.is_running(), "queuepace ended at its start");
            daemon.get("/api/v1/pools").is_some()
        });
        daemon
    }

    /// The body of a successful answer.
    pub fn get(&self, path: &str) -> Option<String> {
        block_on(async {
            let response = http().get(format!("{}{path}", self.url)).send().await.ok()?;
            response.error_for_status().ok()?.text().await.ok()
        })
    }

    #[track_caller]
    pub fn status(&self) -> Value {
        let body = self.get("/api/v1/pools").expect("queuepace does not answer");
        assert!(!body.contains(PASSWORD), "the API shows the password: {body}");
        serde_json::from_str(&body).unwrap()
    }

    #[track_caller]
    pub fn pools(&self) -> Vec<Pool> {
        let pools = &self.status()["pools"];
        Vec::deserialize(pools).unwrap_or_else(|error| panic!("{error} in {pools}"))
    }

    #[track_caller]
    pub fn until_role(&self, role: &str) {
        super::poll_every(super::ms(50), role, || (self.status()["role"] == role).then_some(()));
    }

    /// The only pool, as it is now.
    #[track_caller]
    pub fn pool(&self) -> Pool {
        self.until("there is a pool", |_| true)
    }

    /// Waits until a pool meets `condition`, and returns it.
    #[track_caller]
    pub fn until(&self, what: &str, condition: impl Fn(&Pool) -> bool) -> Pool {
        wait_for(what, || self.pools().into_iter().find(&condition))
    }

    /// Waits until the only pool has been seen empty, as it is before a test's first message.
    #[track_caller]
    pub fn until_idle(&self) -> Pool {
        self.until("the queue is seen empty", |pool| {
            pool.backlog == Some(0.0) && pool.desired.is_some()
        })
    }

    /// Waits until the pool of this name meets `condition`, and returns it.
    #[track_caller]
    pub fn until_pool(&self, name: &str, what: &str, condition: impl Fn(&Pool) -> bool) -> Pool {
        self.until(&format!("{name}: {what}"), |pool| pool.name == name && condition(pool))
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    pub fn is_running(&mut self) -> bool {
        self.process.try_wait().unwrap().is_none()
    }

    /// Sends a signal such as `TERM` or `KILL`, and waits for the exit code.
    pub fn stop(&mut self, signal: &str) -> Option<i32> {
        send_signal(signal, self.pid());
        wait_for("queuepace ends", || self.process.try_wait().unwrap()).code()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let failed = std::thread::panicking();
        if failed {
            let state = self.get("/api/v1/pools").unwrap_or_default();
            eprintln!("--- queuepace's log\n{}--- its last state\n{state}", self.log());
        }
        self.process.kill().ok();
        self.process.wait().ok();
        assert!(failed || !self.log().contains(PASSWORD), "the password is in:\n{}", self.log());
    }
}
