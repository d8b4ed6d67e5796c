//! What one test has to itself: a vhost, a project and a folder.

use std::ffi::OsStr;
use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::Method;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::docker::{remove_now, unique_name};
use super::machine::{self, SharedUse};
use super::{Broker, Container, Daemon, Outcome, PASSWORD, Proxy, Queue, USER};
use super::{docker, eventually, images, remove_at_exit};

/// When dropped, it removes its vhost and all that carries one of its [`labels`](Self::labels).
pub struct Rig {
    pub broker: Arc<Broker>,
    /// The name of the queuepace project and of the Compose project.
    pub project: String,
    pub vhost: String,
    folder: TempDir,
    _machine: SharedUse,
}

impl Rig {
    pub fn new() -> Self {
        Self::on(Broker::shared())
    }

    pub fn on(broker: Arc<Broker>) -> Self {
        Self::in_vhost(broker, &unique_name())
    }

    pub fn in_vhost(broker: Arc<Broker>, vhost: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let rig = Self {
            broker,
            project: unique_name(),
            vhost: vhost.into(),
            folder,
            _machine: machine::share(),
        };
        for label in rig.labels() {
            remove_at_exit(&label);
        }
        rig.broker.put(&format!("vhosts/{}", rig.escaped_vhost()), json!({}));
        rig.permit(USER);
        rig
    }

    /// Gives a user every permission on the vhost.
    pub fn permit(&self, user: &str) {
        let everything = json!({ "configure": ".*", "write": ".*", "read": ".*" });
        self.broker.put(&format!("permissions/{}/{user}", self.escaped_vhost()), everything);
    }

    /// The vhost's URL, for the host and for containers on the broker's network.
    pub fn url(&self) -> String {
        self.url_at("amqp", self.broker.address)
    }

    /// The vhost's URL at another address, such as that of a [relay](Broker::relay).
    pub fn url_at(&self, scheme: &str, address: IpAddr) -> String {
        format!("{scheme}://{USER}:{PASSWORD}@{address}/{}", self.escaped_vhost())
    }

    pub fn queue(&self, name: &str) -> Queue {
        self.queue_of_type(name, "classic")
    }

    pub fn queue_of_type(&self, name: &str, kind: &str) -> Queue {
        let queue = self.undeclared_queue(name);
        queue.declare(name, kind);
        queue
    }

    pub fn undeclared_queue(&self, name: &str) -> Queue {
        Queue::new(self.url(), name)
    }

    /// The folder that commands run in.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn write(&self, name: &str, text: &str) -> PathBuf {
        let path = self.folder().join(name);
        fs::write(&path, text).unwrap();
        path
    }

    /// The flags for a pool of example workers on `queue`, and then `more`, split as a shell does.
    pub fn flags(&self, queue: &Queue, more: &str) -> Vec<String> {
        let network = &self.broker.network;
        let flags = ["--queue", &queue.name, "--image", images::worker(), "--network", network];
        let env = queue.worker_env().map(|variable| format!("--env={variable}"));
        let more = shell_words::split(more).unwrap();
        flags.map(String::from).into_iter().chain(env).chain(more).collect()
    }

    /// The same pool as TOML, named after its queue. `keys` go into the pool's table and
    /// `docker_keys` into its `docker` table, where `image` and `network` replace the usual ones.
    pub fn pool(&self, queue: &Queue, keys: &str, docker_keys: &str) -> String {
        let mut docker: toml::Table = docker_keys.parse().unwrap();
        docker.entry("image").or_insert(images::worker().into());
        docker.entry("network").or_insert(self.broker.network.as_str().into());
        let env = docker.entry("env").or_insert(toml::Table::new().into());
        for variable in queue.worker_env() {
            let (key, value) = variable.split_once('=').unwrap();
            env.as_table_mut().unwrap().entry(key).or_insert(value.into());
        }
        format!("[pools.{:?}]\n{keys}\ndocker = {}\n", queue.name, toml::Value::from(docker))
    }

    /// Writes `queuepace.toml`, with the broker and then `pools`.
    pub fn write_settings(&self, pools: &str) -> PathBuf {
        self.write("queuepace.toml", &format!("[broker]\nurl = {:?}\n\n{pools}", self.url()))
    }

    /// `queuepace SUBCOMMAND`, which gets this rig's broker, project and state folder from the
    /// environment. A flag overrides those.
    pub fn command(&self, subcommand: &str) -> Command {
        let mut command = Command::new(images::BINARY);
        command.arg(subcommand).current_dir(self.folder());
        command.env("QUEUEPACE_PROJECT", &self.project);
        command.env("QUEUEPACE_STATE_DIR", self.folder().join("state"));
        command.env("QUEUEPACE_BROKER", self.url());
        command
    }

    /// Runs a subcommand to its end.
    #[track_caller]
    pub fn queuepace(&self, subcommand: &str, arguments: &[impl AsRef<OsStr>]) -> Outcome {
        let outcome = Outcome::of(self.command(subcommand).args(arguments));
        assert!(!outcome.text().contains(PASSWORD), "the password is in: {outcome:?}");
        outcome
    }

    /// Runs a command line, split as a shell does, against a running queuepace.
    #[track_caller]
    pub fn tell(&self, daemon: &Daemon, line: &str) -> Outcome {
        let words = shell_words::split(&format!("{line} --url {}", daemon.url)).unwrap();
        self.queuepace(&words[0], &words[1..])
    }

    /// Like [`tell`](Self::tell), with `--json`. Returns the output, which must be JSON.
    #[track_caller]
    pub fn ask(&self, daemon: &Daemon, line: &str) -> Value {
        let outcome = self.tell(daemon, &format!("{line} --json"));
        serde_json::from_str(&outcome.stdout).unwrap_or_else(|_| panic!("{line}: {outcome:?}"))
    }

    /// Where the project's history is kept. The folder is made.
    pub fn history_file(&self) -> PathBuf {
        let folder = self.folder().join("state/projects").join(&self.project);
        fs::create_dir_all(&folder).unwrap();
        folder.join("history.db")
    }

    /// Starts `queuepace run` with [`flags`](Self::flags).
    pub fn run(&self, queue: &Queue, more: &str) -> Daemon {
        let mut command = self.command("run");
        command.args(self.flags(queue, more));
        self.start(command)
    }

    /// Starts `queuepace run` with a settings file that has these pools.
    pub fn run_file(&self, pools: &str) -> Daemon {
        self.write_settings(pools);
        let mut command = self.command("run");
        command.env_remove("QUEUEPACE_BROKER");
        self.start(command)
    }

    /// Starts `queuepace run` with the settings file that is there, and this proxy as its engine.
    pub fn run_through(&self, engine: &Proxy) -> Daemon {
        let mut command = self.command("run");
        command.env_remove("QUEUEPACE_BROKER").env("DOCKER_HOST", &engine.address);
        self.start(command)
    }

    /// Starts any `run` [`command`](Self::command), on a free port.
    pub fn start(&self, command: Command) -> Daemon {
        Daemon::start(command, self.folder().join(format!("{}.log", unique_name())))
    }

    /// The running containers that queuepace started for this project.
    pub fn workers(&self) -> Vec<Container> {
        Container::running(&[&format!("label=queuepace.project={}", self.project)])
    }

    /// The containers that queuepace made for this project, stopped ones included.
    pub fn containers(&self) -> Vec<Container> {
        Container::all(&[&format!("label=queuepace.project={}", self.project)])
    }

    /// Drains a pool with an override, which saves waiting for the controller's idle timer.
    #[track_caller]
    pub fn scale_to_zero(&self, daemon: &Daemon, pool: &str) {
        self.ask(daemon, &format!("scale {pool} 0 --for 1h"));
        eventually("the pool is at zero", || self.workers().is_empty());
    }

    /// Starts an example worker that is not queuepace's, with these further `docker run` options.
    pub fn start_worker(&self, queue: &Queue, options: &[&str]) -> Container {
        let ([label, ..], env) = (self.labels(), queue.worker_env());
        let mut run = vec!["run", "--detach", "--label", &label, "--network", &self.broker.network];
        run.extend(env.iter().flat_map(|variable| ["--env", variable]));
        Container(docker(&[&run, options, &[images::worker()]].concat()))
    }

    /// The labels that mark this rig's containers. A test gives the first to what it makes itself.
    pub fn labels(&self) -> [String; 3] {
        ["queuepace.test", "queuepace.project", "com.docker.compose.project"]
            .map(|key| format!("{key}={}", self.project))
    }

    pub fn escaped_vhost(&self) -> String {
        utf8_percent_encode(&self.vhost, NON_ALPHANUMERIC).to_string()
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        // Twice, as a queuepace in a container may start a worker while it is being removed.
        remove_now(&[self.labels(), self.labels()].concat());
        self.broker.api(Method::DELETE, &format!("vhosts/{}", self.escaped_vhost()), Value::Null);
    }
}
