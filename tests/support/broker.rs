//! RabbitMQ in a container, on a Docker network of its own.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use itertools::Itertools;
use reqwest::Method;
use serde_json::Value;

use super::docker::{remove_now, unique_name};
use super::machine::{self, SharedUse};
use super::{Container, block_on, docker, eventually, http, images, output, remove_at_exit, secs};

pub const USER: &str = "app";
/// Every run of queuepace is checked for this in its output.
pub const PASSWORD: &str = "hunter2-of-the-broker";

pub const IMAGE: &str = "rabbitmq:4-management";
/// Made by `scripts/stand-in-images old-broker`.
pub const OLD_IMAGE: &str = "queuepace-test-rabbitmq:debian";
/// Idle schedulers would spin, and take the processor from the workers.
pub const ERLANG_FLAGS: &str =
    "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS=+S 2:2 +sbwt none +sbwtdcpu none +sbwtdio none";

/// Sixteen times a container's usual share, as the shared broker serves many tests at once.
const CPU_SHARES: &str = "--cpu-shares=16384";
const TLS_CONF: &str = "listeners.ssl.default = 5671
ssl_options.certfile = /etc/rabbitmq/broker.pem
ssl_options.keyfile = /etc/rabbitmq/broker.key
management.tcp.port = 15672
management.ssl.port = 15671
management.ssl.certfile = /etc/rabbitmq/broker.pem
management.ssl.keyfile = /etc/rabbitmq/broker.key";
/// The certificate names this many addresses of the broker's network, so that it is valid for
/// relays that are started later.
const TLS_ADDRESSES: u32 = 100;

pub struct Broker {
    pub container: Container,
    /// Workers on this network reach the broker from their own addresses, with no NAT.
    pub network: String,
    /// Reachable from the host and from the network, where the name `rabbitmq` also resolves.
    pub address: IpAddr,
    /// The certificate of the authority that signed the broker's, in PEM, if the broker has TLS.
    pub ca_certificate: Option<String>,
    _machine: SharedUse,
}

impl Broker {
    /// The broker for all tests that neither restart nor reconfigure it. It also has TLS, for AMQP
    /// on 5671 and for the management API on 15671.
    pub fn shared() -> Arc<Self> {
        static SHARED: LazyLock<Arc<Broker>> = LazyLock::new(Broker::start_shared);
        let _machine = machine::share();
        SHARED.clone()
    }

    fn start_shared() -> Arc<Self> {
        let network = network();
        let folder = tempfile::tempdir().unwrap();
        make_certificates(folder.path(), &network);
        let files = ["broker.pem", "broker.key"].map(|name| folder.path().join(name));
        let mut broker = Self::launch(
            &network,
            IMAGE,
            TLS_CONF,
            &files,
            &["--network-alias=rabbitmq", CPU_SHARES],
        );
        broker.ca_certificate = Some(fs::read_to_string(folder.path().join("ca.pem")).unwrap());
        // This broker is never dropped, so it must not keep a test from running alone.
        broker._machine = SharedUse::default();
        broker.wait_until_up();
        Arc::new(broker)
    }

    /// A broker to restart or reconfigure.
    pub fn start() -> Arc<Self> {
        Self::start_with(IMAGE, "", &[])
    }

    /// With more lines of `rabbitmq.conf`, and more options of `docker run`.
    pub fn start_with(image: &str, conf: &str, options: &[&str]) -> Arc<Self> {
        let options = [&["--network-alias=rabbitmq"], options].concat();
        let broker = Self::launch(&network(), image, conf, &[], &options);
        broker.wait_until_up();
        Arc::new(broker)
    }

    /// Three nodes on one network. All go when the first of them is dropped.
    pub fn cluster(conf: &str) -> [Arc<Self>; 3] {
        let (network, key) = (network(), "cluster_formation.classic_config.nodes");
        let peers = [0, 1, 2].map(|n| format!("{key}.{n} = rabbit@node{n}\n")).concat();
        let conf =
            format!("cluster_formation.peer_discovery_backend = classic_config\n{peers}{conf}");
        let cookie = format!("--env=RABBITMQ_ERLANG_COOKIE={network}");
        let nodes = [0, 1, 2].map(|n| {
            let names = ["hostname", "network-alias"].map(|option| format!("--{option}=node{n}"));
            Arc::new(Self::launch(&network, IMAGE, &conf, &[], &[&names[0], &names[1], &cookie]))
        });
        nodes.iter().for_each(|node| node.wait_until_up());
        eventually("the nodes have joined", || nodes.iter().all(|node| node.running_nodes() == 3));
        nodes
    }

    pub fn running_nodes(&self) -> usize {
        let nodes = self.api(Method::GET, "nodes", Value::Null).unwrap_or_default();
        nodes.as_array().into_iter().flatten().filter(|node| node["running"] == true).count()
    }

    /// `files` are copied to `/etc/rabbitmq`.
    fn launch(network: &str, image: &str, conf: &str, files: &[PathBuf], options: &[&str]) -> Self {
        let machine = machine::share();
        assert!(!docker(&["images", "-q", image]).is_empty(), "no {image}: run scripts/test-setup");
        let user = format!("RABBITMQ_DEFAULT_USER={USER}");
        let password = format!("RABBITMQ_DEFAULT_PASS={PASSWORD}");
        let create = ["create", "--network", network, "--label", &label(network)];
        let env = ["-e", &user, "-e", &password, "-e", ERLANG_FLAGS];
        let container = Container(docker(&[&create[..], &env, options, &[image]].concat()));
        let copy = |file: &Path, folder: &str| {
            docker(&["cp", file.to_str().unwrap(), &format!("{}:{folder}", container.0)]);
        };
        if !conf.is_empty() {
            let folder = tempfile::tempdir().unwrap();
            let file = folder.path().join("50-test.conf");
            fs::write(&file, format!("{conf}\n")).unwrap();
            copy(&file, "/etc/rabbitmq/conf.d");
        }
        for file in files {
            copy(file, "/etc/rabbitmq");
        }
        docker(&["start", &container.0]);
        Self {
            address: container.address(),
            container,
            network: network.into(),
            ca_certificate: None,
            _machine: machine,
        }
    }

    pub fn stop(&self) {
        docker(&["stop", "--time=60", &self.container.0]);
    }

    pub fn start_again(&self) {
        docker(&["start", &self.container.0]);
        assert_eq!(self.container.address(), self.address, "another container took the address");
        self.wait_until_up();
    }

    /// Another address for the broker, `round_trip` away, with only these `PORT:BROKER_PORT` open.
    pub fn relay(&self, round_trip: Duration, ports: &[&str]) -> IpAddr {
        let (host, delay) = (self.address.to_string(), (round_trip / 2).as_millis().to_string());
        let command = [images::worker(), "test-relay", &host, &delay];
        let address = run_on(&self.network, &[&command, ports].concat()).address();
        let last = ports.last().unwrap().split(':').next().unwrap().parse().unwrap();
        eventually("the relay listens", || listens(address, last));
        address
    }

    /// Calls the management API at `/api/PATH`. `None` is any answer but success.
    pub fn api(&self, method: Method, path: &str, body: Value) -> Option<Value> {
        block_on(async {
            let mut request = http()
                .request(method, format!("http://{}:15672/api/{path}", self.address))
                .basic_auth(USER, Some(PASSWORD));
            if !body.is_null() {
                request = request.json(&body);
            }
            let response = request.send().await.ok()?.error_for_status().ok()?;
            Some(response.json().await.unwrap_or_default())
        })
    }

    #[track_caller]
    pub fn put(&self, path: &str, body: Value) {
        assert!(self.api(Method::PUT, path, body).is_some(), "the broker refused {path}");
    }

    fn wait_until_up(&self) {
        // The AMQP port opens last.
        eventually("the broker is up", || {
            let running = self.container.inspect()["State"]["Running"] == true;
            assert!(running, "the broker ended at its start:\n{}", self.container.logs());
            listens(self.address, 5672)
        });
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        remove_now(&[label(&self.network)]);
    }
}

fn network() -> String {
    let network = unique_name();
    remove_at_exit(&label(&network));
    docker(&["network", "create", "--label", &label(&network), &network]);
    network
}

/// Writes `ca.pem`, and `broker.pem` with `broker.key` for the first addresses of `network`.
fn make_certificates(folder: &Path, network: &str) {
    let subnet =
        docker(&["network", "inspect", "--format={{(index .IPAM.Config 0).Subnet}}", network]);
    let base: Ipv4Addr = subnet.split('/').next().unwrap().parse().unwrap();
    let addresses = (1..=TLS_ADDRESSES).map(|host| Ipv4Addr::from_bits(base.to_bits() + host));
    let names = addresses.map(|address| format!("IP:{address}")).join(",");
    let script = format!(
        "new='openssl req -x509 -days 2 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256'
         $new -subj /CN=ca -keyout ca.key -out ca.pem
         $new -subj /CN=broker -keyout broker.key -out broker.pem -CA ca.pem -CAkey ca.key \
             -addext subjectAltName={names} -addext basicConstraints=CA:FALSE
         chmod a+r broker.*"
    );
    output(Command::new("sh").args(["-ec", &script]).current_dir(folder));
}

fn label(network: &str) -> String {
    format!("queuepace.test={network}")
}

fn run_on(network: &str, arguments: &[&str]) -> Container {
    let run = ["run", "--detach", "--network", network, "--label", &label(network)];
    Container(docker(&[&run, arguments].concat()))
}

fn listens(address: IpAddr, port: u16) -> bool {
    TcpStream::connect_timeout(&(address, port).into(), secs(1)).is_ok()
}
