//! The Docker CLI and API, and the removal of whatever a test made.
//!
//! Anything that is polled goes through the API, because each run of the CLI costs far more CPU.

use std::io::Write;
use std::net::IpAddr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{LazyLock, Mutex};

use itertools::Itertools;
use reqwest::Method;
use serde_json::{Value, json};

use super::{TIMEOUT, block_on, output};

/// Each frame of a container's log begins with its stream (4 bytes) and its length (4 bytes).
const LOG_HEADER_BYTES: usize = 8;

/// Reads filters to the end of its input, then removes all that they match.
const CLEANUP_SCRIPT: &str = r#"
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

/// The socket of the engine that the CLI uses.
pub(super) fn engine_socket() -> &'static Path {
    static SOCKET: LazyLock<PathBuf> = LazyLock::new(|| {
        let host = docker(&["context", "inspect", "--format", "{{.Endpoints.docker.Host}}"]);
        host.trim_start_matches("unix://").into()
    });
    &SOCKET
}

/// Calls the engine's API. Returns the body, or `None` if the engine answers with an error.
fn call_engine(method: Method, path: &str, query: &[(&str, &str)]) -> Option<Vec<u8>> {
    static CLIENT: LazyLock<reqwest::Client> = LazyLock::new(|| {
        reqwest::Client::builder().unix_socket(engine_socket()).timeout(TIMEOUT).build().unwrap()
    });
    block_on(async {
        let request = CLIENT.request(method, format!("http://docker/{path}")).query(query);
        let response = request.send().await.expect("the Docker engine does not answer");
        Some(response.error_for_status().ok()?.bytes().await.ok()?.into())
    })
}

fn get_json(path: &str, query: &[(&str, &str)]) -> Option<Value> {
    let body = call_engine(Method::GET, path, query)?;
    Some(serde_json::from_slice(&body).unwrap())
}

/// One text field of each object in a list. The engine sends `null` for some empty lists.
fn field_of_each(list: &Value, field: &str) -> Vec<String> {
    let objects = list.as_array().into_iter().flatten();
    objects.map(|object| object[field].as_str().unwrap().to_owned()).collect()
}

/// Removes the containers, networks and volumes with this `key=value` label once this process
/// has ended, however it ends: the input of the cleanup script closes with it.
pub fn remove_at_exit(label: &str) {
    static CLEANUP: LazyLock<Mutex<Child>> = LazyLock::new(|| {
        let mut command = Command::new("sh");
        command.args(["-c", CLEANUP_SCRIPT]);
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        // In a process group of its own, Ctrl-C does not reach the script.
        Mutex::new(command.process_group(0).spawn().unwrap())
    });
    writeln!(CLEANUP.lock().unwrap().stdin.as_mut().unwrap(), "label={label}").unwrap();
}

/// Removes the containers, networks and volumes that have one of these `key=value` labels.
pub(super) fn remove_now(labels: &[String]) {
    for label in labels {
        for Container(id) in Container::all(&[&format!("label={label}")]) {
            call_engine(Method::DELETE, &format!("containers/{id}"), &[("force", "1"), ("v", "1")]);
        }
    }
    for label in labels {
        let filters = json!({ "label": [label] }).to_string();
        let networks = get_json("networks", &[("filters", &filters)]).unwrap_or_default();
        for id in field_of_each(&networks, "Id") {
            call_engine(Method::DELETE, &format!("networks/{id}"), &[]);
        }
        let volumes = get_json("volumes", &[("filters", &filters)]).unwrap_or_default();
        for name in field_of_each(&volumes["Volumes"], "Name") {
            call_engine(Method::DELETE, &format!("volumes/{name}"), &[]);
        }
    }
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
        Self::list(filters, false)
    }

    /// Like [`running`](Self::running), with the stopped containers too.
    pub fn all(filters: &[&str]) -> Vec<Self> {
        Self::list(filters, true)
    }

    fn list(filters: &[&str], with_stopped: bool) -> Vec<Self> {
        let by_key = filters.iter().map(|filter| filter.split_once('=').unwrap()).into_group_map();
        let filters = json!(by_key).to_string();
        let query = [("all", &*with_stopped.to_string()), ("filters", &filters)];
        let list = get_json("containers/json", &query).expect("the engine lists no containers");
        field_of_each(&list, "Id").into_iter().map(Self).sorted().collect()
    }

    #[track_caller]
    pub fn inspect(&self) -> Value {
        self.try_inspect().expect("the container does not exist")
    }

    /// `None` if the container has been removed.
    pub fn try_inspect(&self) -> Option<Value> {
        get_json(&format!("containers/{}/json", self.0), &[])
    }

    /// Whether the container exists and has this `KEY=VALUE` in its environment.
    pub fn has_env(&self, variable: &str) -> bool {
        self.try_inspect().is_some_and(|details| {
            details["Config"]["Env"].as_array().unwrap().contains(&json!(variable))
        })
    }

    /// The address of a container that is on one network.
    pub fn address(&self) -> IpAddr {
        let details = self.inspect();
        let networks = details["NetworkSettings"]["Networks"].as_object().unwrap();
        networks.values().next().unwrap()["IPAddress"].as_str().unwrap().parse().unwrap()
    }

    /// Standard output and standard error together. Empty if the container has been removed.
    pub fn logs(&self) -> String {
        let path = format!("containers/{}/logs", self.0);
        let query = [("stdout", "1"), ("stderr", "1")];
        let frames = call_engine(Method::GET, &path, &query).unwrap_or_default();
        let mut rest = frames.as_slice();
        let mut text = Vec::new();
        while let Some((header, after)) = rest.split_at_checked(LOG_HEADER_BYTES) {
            let length = u32::from_be_bytes(header[4..].try_into().unwrap()) as usize;
            text.extend(&after[..length]);
            rest = &after[length..];
        }
        String::from_utf8_lossy(&text).into_owned()
    }
}
