//! The harness of the live tests and benchmarks: a real broker, real containers and the real
//! binary. Start from [`Rig`]. Run `scripts/test-setup` once first.

// The tests and the benchmarks each use a part of it.
#![allow(dead_code, unused_imports)]

mod broker;
mod browser;
mod checker;
mod cluster;
mod compose;
pub mod compose_service;
mod daemon;
mod docker;
pub mod images;
mod machine;
mod pki;
mod proxy;
mod queue;
mod rig;
pub mod scenarios;
mod second_engine;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::thread::sleep;
use std::time::{Duration, Instant};

pub use broker::{Broker, ERLANG_FLAGS, IMAGE, OLD_IMAGE, PASSWORD, USER};
pub use browser::Browser;
pub use checker::Checker;
pub use cluster::{Kubernetes, Namespace, Swarm, example};
pub use compose::Compose;
pub use daemon::{Daemon, Outcome, Pool};
pub use docker::{Container, docker, remove_at_exit};
pub use machine::run_alone;
pub use pki::Pki;
pub use proxy::{Fault, Proxy};
pub use queue::{Queue, Record, percentile};
pub use rig::Rig;
pub use second_engine::SecondEngine;

pub const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// Only a failing test waits this long, so it can allow for a very busy machine.
const TIMEOUT: Duration = Duration::from_secs(150);
/// Many tests wait at once, and each poll costs the engine, the broker or queuepace some CPU.
const WAIT_INTERVAL: Duration = Duration::from_millis(400);
const CHECK_INTERVAL: Duration = Duration::from_millis(200);

pub const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// Waits until `condition` holds.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

/// Waits until `find` has a value.
#[track_caller]
pub fn wait_for<T>(what: &str, find: impl FnMut() -> Option<T>) -> T {
    poll_every(WAIT_INTERVAL, what, find)
}

/// Like [`eventually`], but polls often: for a condition that is cheap or is being timed.
#[track_caller]
pub fn promptly(what: &str, mut condition: impl FnMut() -> bool) {
    poll_every(ms(10), what, || condition().then_some(()));
}

#[track_caller]
fn poll_every<T>(interval: Duration, what: &str, mut find: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = find() {
            return value;
        }
        assert!(start.elapsed() < TIMEOUT, "timed out after {TIMEOUT:?} waiting until {what}");
        sleep(interval);
    }
}

/// Checks that `condition` holds for the whole of `time`.
#[track_caller]
pub fn throughout(time: Duration, what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while start.elapsed() < time {
        assert!(condition(), "after {:.1?} this no longer held: {what}", start.elapsed());
        sleep(CHECK_INTERVAL);
    }
}

/// A program that `scripts/test-setup` installs, such as `compose-v5` or `prometheus`.
pub fn tool(name: &str) -> PathBuf {
    let path = Path::new(ROOT).join("target/tools/bin").join(name);
    assert!(path.exists(), "{name} is missing: run scripts/test-setup");
    path
}

/// Runs a command that must succeed, and returns its trimmed output.
#[track_caller]
pub fn output(command: &mut Command) -> String {
    let outcome = Outcome::of(command);
    assert_eq!(outcome.code, Some(0), "{command:?} failed: {}", outcome.stderr);
    outcome.stdout.trim().to_owned()
}

pub fn send_signal(signal: &str, pid: u32) {
    output(Command::new("sh").args(["-c", &format!("kill -{signal} {pid}")]));
}

/// Lets plain, blocking tests use the asynchronous clients.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    static RUNTIME: LazyLock<tokio::runtime::Runtime> = LazyLock::new(|| {
        #[allow(deprecated, reason = "ring is the provider that queuepace is built with")]
        rustls::crypto::ring::default_provider().install_default().ok();
        tokio::runtime::Runtime::new().unwrap()
    });
    RUNTIME.block_on(future)
}

/// The client for requests made inside [`block_on`].
pub fn http() -> &'static reqwest::Client {
    static CLIENT: LazyLock<reqwest::Client> = LazyLock::new(|| {
        let builder = reqwest::Client::builder().no_proxy().pool_max_idle_per_host(0);
        builder.timeout(secs(30)).build().unwrap()
    });
    &CLIENT
}

/// Serves a mock on loopback until this process ends.
pub fn serve(mock: axum::Router) -> SocketAddr {
    block_on(async {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(axum::serve(listener, mock).into_future());
        address
    })
}
