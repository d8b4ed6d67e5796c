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

const IMAGE: &str = "rabbitmq:4-management";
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
        assert!(!docker(&["images", "-q", IMAGE]).is_empty(), "no {IMAGE}: run scripts/test-setup");
        let network = unique_name();
        let label = label(&network);
        remove_at_exit(&label);
        docker(&["network", "create", "--label", &label, &network]);
        let user = format!("RABBITMQ_DEFAULT_USER={USER}");
        let password = format!("RABBITMQ_DEFAULT_PASS={PASSWORD}");
        let options = ["--network-alias=rabbitmq", "-e", &user, "-e", &password, "-e", ERLANG];
        let container = run_on(&network, &[&options[..], &[IMAGE]].concat());
        let broker = Self { address: container.address(), container, network };
        broker.wait_until_up();
        Arc::new(broker)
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
