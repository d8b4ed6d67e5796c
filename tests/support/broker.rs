//! RabbitMQ in a container, on a Docker network of its own.

use std::net::{IpAddr, TcpStream};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use reqwest::Method;
use serde_json::Value;

use super::docker::{remove_now, unique_name};
use super::{Container, block_on, docker, eventually, http, images, remove_at_exit, secs};

pub const USER: &str = "app";
/// Every run of queuepace is checked for this in its output.
pub const PASSWORD: &str = "hunter2-of-the-broker";

pub const IMAGE: &str = "rabbitmq:4-management";
/// Made by `scripts/stand-in-images old-broker`.
pub const OLD_IMAGE: &str = "queuepace-test-rabbitmq:debian";
/// Idle schedulers would spin, and take the processor from the workers.
const ERLANG: &str =
    "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS=+S 2:2 +sbwt none +sbwtdcpu none +sbwtdio none";

pub struct Broker {
    pub container: Container,
    /// Workers on this network reach the broker from their own addresses, with no NAT.
    pub network: String,
    /// Good on the host and on the network, where the name `rabbitmq` is too.
    pub address: IpAddr,
}

impl Broker {
    /// The one for all tests that leave the broker itself alone.
    pub fn shared() -> Arc<Self> {
        static SHARED: LazyLock<Arc<Broker>> = LazyLock::new(Broker::start);
        SHARED.clone()
    }

    /// A broker to restart or reconfigure.
    pub fn start() -> Arc<Self> {
        Self::start_with(IMAGE, "", &[])
    }

    /// With more lines of `rabbitmq.conf`, and more options of `docker run`.
    pub fn start_with(image: &str, conf: &str, options: &[&str]) -> Arc<Self> {
        let options = [&["--network-alias=rabbitmq"], options].concat();
        let broker = Self::launch(&network(), image, conf, &options);
        broker.wait_until_up();
        broker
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
            Self::launch(&network, IMAGE, &conf, &[&names[0], &names[1], &cookie])
        });
        nodes.iter().for_each(|node| node.wait_until_up());
        eventually("the nodes have joined", || nodes.iter().all(|node| node.running_nodes() == 3));
        nodes
    }

    pub fn running_nodes(&self) -> usize {
        let nodes = self.api(Method::GET, "nodes", Value::Null).unwrap_or_default();
        nodes.as_array().into_iter().flatten().filter(|node| node["running"] == true).count()
    }

    fn launch(network: &str, image: &str, conf: &str, options: &[&str]) -> Arc<Self> {
        assert!(!docker(&["images", "-q", image]).is_empty(), "no {image}: run scripts/test-setup");
        let user = format!("RABBITMQ_DEFAULT_USER={USER}");
        let password = format!("RABBITMQ_DEFAULT_PASS={PASSWORD}");
        let create = ["create", "--network", network, "--label", &label(network)];
        let env = ["-e", &user, "-e", &password, "-e", ERLANG];
        let container = Container(docker(&[&create[..], &env, options, &[image]].concat()));
        if !conf.is_empty() {
            let folder = tempfile::tempdir().unwrap();
            let file = folder.path().join("50-test.conf");
            std::fs::write(&file, format!("{conf}\n")).unwrap();
            docker(&[
                "cp",
                file.to_str().unwrap(),
                &format!("{}:/etc/rabbitmq/conf.d", container.0),
            ]);
        }
        docker(&["start", &container.0]);
        Arc::new(Self { address: container.address(), container, network: network.into() })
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
