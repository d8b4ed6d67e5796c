//! The Docker CLI, and the removal of whatever a test made.

use std::io::Write;
use std::net::IpAddr;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::{LazyLock, Mutex};

use serde_json::Value;

use super::{Outcome, output};

/// Reads filters to the end of its input, then removes all that they match.
const SWEEP: &str = r#"
    filters=$(cat)
    for filter in $filters; do docker ps -aqf "$filter" | xargs -r docker rm -fv; done
    for filter in $filters; do
        docker network ls -qf "$filter" | xargs -r docker network rm
        docker volume ls -qf "$filter" | xargs -r docker volume rm
    done"#;

/// Runs `docker`, which must succeed, and returns its output.
#[track_caller]
pub fn docker(arguments: &[&str]) -> String {
    output(Command::new("docker").args(arguments))
}

/// Removes the containers, networks and volumes with this `key=value` label once this process
/// has ended, however it ends: the sweeper's input closes with it.
pub fn remove_at_exit(label: &str) {
    static AT_EXIT: LazyLock<Mutex<Child>> = LazyLock::new(|| Mutex::new(sweeper()));
    tell(&mut AT_EXIT.lock().unwrap(), label);
}

pub(super) fn remove_now(labels: &[String]) {
    let mut sweeper = sweeper();
    labels.iter().for_each(|label| tell(&mut sweeper, label));
    sweeper.wait().unwrap();
}

fn sweeper() -> Child {
    let mut command = Command::new("sh");
    command.args(["-c", SWEEP]).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
    // In a group of its own, Ctrl-C does not reach it.
    command.process_group(0).spawn().unwrap()
}

fn tell(sweeper: &mut Child, label: &str) {
    writeln!(sweeper.stdin.as_mut().unwrap(), "label={label}").unwrap();
}

/// A name that no other test, here or in another process, has.
pub(super) fn unique_name() -> String {
    format!("qptest{:08x}", rand::random::<u32>())
}

/// A container's id. Its first 12 characters are its host name, as in the workers' record.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Container(pub String);

impl Container {
    /// The running containers that pass all `filters` of `docker ps`, in a stable order.
    pub fn running(filters: &[&str]) -> Vec<Self> {
        Self::list(&[], filters)
    }

    /// The same, stopped ones included.
    pub fn all(filters: &[&str]) -> Vec<Self> {
        Self::list(&["--all"], filters)
    }

    fn list(flags: &[&str], filters: &[&str]) -> Vec<Self> {
        let mut arguments = [&["ps", "--quiet", "--no-trunc"], flags].concat();
        arguments.extend(filters.iter().flat_map(|filter| ["--filter", filter]));
        let mut found: Vec<_> = docker(&arguments).lines().map(|id| Self(id.into())).collect();
        found.sort();
        found
    }

    pub fn inspect(&self) -> Value {
        serde_json::from_str(&docker(&["inspect", "--format", "{{json .}}", &self.0])).unwrap()
    }

    pub fn address(&self) -> IpAddr {
        let format = "{{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}";
        docker(&["inspect", "--format", format, &self.0]).parse().unwrap()
    }

    pub fn logs(&self) -> String {
        Outcome::of(Command::new("docker").args(["logs", &self.0])).text()
    }
}
