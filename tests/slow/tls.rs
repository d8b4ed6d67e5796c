//! TLS with a private authority and client certificates, to each thing that queuepace talks to.

use std::fs;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::process::{Child, Command, Stdio};
use std::thread;

use serde_json::json;

use crate::support::*;

/// AMQP and both APIs ask for a client certificate. Their ports are published on loopback.
fn strict_broker(pki: &Pki) -> (Rig, [String; 3]) {
    let mut conf = "listeners.ssl.default = 5671
        management.tcp.port = 15672
        management.ssl.port = 15671
        prometheus.ssl.port = 15691
        auth_mechanisms.1 = PLAIN
        auth_mechanisms.2 = EXTERNAL
        ssl_cert_login_from = common_name\n"
        .to_owned();
    for prefix in ["ssl_options", "management.ssl", "prometheus.ssl"] {
        conf += &format!(
            "{prefix}.cacertfile = /pki/ca.pem
             {prefix}.certfile = /pki/server.pem
             {prefix}.keyfile = /pki/server.key
             {prefix}.verify = verify_peer
             {prefix}.fail_if_no_peer_cert = true\n"
        );
    }
    let plugins = "[rabbitmq_management,rabbitmq_prometheus,rabbitmq_auth_mechanism_ssl].";
    fs::write(pki.path("plugins"), plugins).unwrap();
    let options = format!(
        "-v {}:/pki:ro -e RABBITMQ_ENABLED_PLUGINS_FILE=/pki/plugins \
         -p 127.0.0.1::5671 -p 127.0.0.1::15671 -p 127.0.0.1::15691",
        pki.path("")
    );
    let broker = Broker::start_with(IMAGE, &conf, &Vec::from_iter(options.split(' ')));
    let places =
        ["5671", "15671", "15691"].map(|port| docker(&["port", &broker.container.0, port]));
    (Rig::on(broker), places)
}

#[test]
fn the_broker_and_both_apis_take_a_client_certificate_and_each_mistake_is_named() {
    let pki = Pki::new();
    let (rig, [amqp, management, prometheus]) = strict_broker(&pki);
    let queue = rig.queue("orders");
    let flags = |url: &str, files: &str| {
        let named = ["ca", "cert", "key"].into_iter().zip(files.split(' '));
        let files =
            String::from_iter(named.map(|(it, file)| format!(" --tls-{it} {}", pki.path(file))));
        format!(
            "--sla 20s --broker {url} --prometheus-url https://{prometheus} \
             --management-url https://{USER}:{PASSWORD}@{management}{files}"
        )
    };
    let check = |url: &str, files| rig.queuepace("check", &rig.flags(&queue, &flags(url, files)));
    let at = |place: &str| format!("amqps://{USER}:{PASSWORD}@{place}/{}", rig.vhost);
    let (url, right) = (at(&amqp), "ca.pem client.pem client.key");
    let external = format!("amqps://{amqp}/{}?auth_mechanism=external", rig.vhost);

    let outcome = check(&url, right);
    assert!(outcome.code == Some(0) && !outcome.stdout.contains("warning"), "{outcome:?}");

    for (url, files, code, words) in [
        (&url, "other-ca.pem client.pem client.key", 1, "not signed by a trusted authority"),
        (&at(&format!("{}:5671", rig.broker.address)), right, 1, "is for another name"),
        (&at(&pki.serve("expired", "").0.to_string()), right, 1, "its certificate has expired"),
        (&url, "ca.pem", 1, "asks for a client certificate"),
        (&url, "ca.pem expired.pem expired.key", 1, "our certificate has expired"),
        (&url, "ca.pem stranger.pem stranger.key", 1, "certificate that it trusts"),
        (&at(&format!("{}:5672", rig.broker.address)), right, 1, "does not speak TLS"),
        (&external, right, 1, "a user with the certificate's name"),
        (&url, "ca.pem client.pem server.key", 2, "is not the key of the certificate"),
        (&url, "ca.pem client.pem locked.key", 2, "has a passphrase"),
        (&url, "ca.pem client.pem", 2, "holds no key"),
        (&url, "ca.key", 2, "holds no certificate"),
        (&url, "none.pem", 2, "cannot read"),
    ] {
        let outcome = check(url, files);
        assert!(
            outcome.code == Some(code) && outcome.stderr.contains(words),
            "{words}: {outcome:?}"
        );
    }
    let notes = check(&rig.url(), "ca.pem expired.pem expired.key").stdout;
    assert_eq!(notes.matches("our certificate has expired").count(), 2, "{notes}");

    // It logs in by a certificate that is renewed while it runs.
    rig.broker.put("users/client", json!({ "password_hash": "", "tags": "" }));
    rig.permit("client");
    let install = |name: &str| {
        let parts =
            ["pem", "key"].map(|kind| fs::read(pki.path(&format!("{name}.{kind}"))).unwrap());
        fs::write(pki.path("both.pem"), parts.concat()).unwrap();
    };
    install("expired");
    let queuepace = rig.run(&queue, &flags(&external, "ca.pem both.pem"));
    queuepace.until("it says why it sees nothing", |pool| pool.warns("certificate has expired"));
    install("client");
    queue.send(10, ms(100));
    queue.all_done_once();
    queuepace.until("the APIs are used", |it| it.in_flight.is_some() && it.warnings.is_empty());

    queuepace.until_role("leader");
    let standby = rig.run(&queue, &flags(&external, "ca.pem both.pem"));
    rig.ask(&queuepace, "pause");
    eventually("a standby hears of it", || standby.status()["pools"][0]["hold"].is_object());
}

#[test]
fn a_query_and_a_webhook_trust_their_own_authority() {
    let (pki, rig) = (Pki::new(), Rig::new());
    let one = r#"{"status": "success", "data": {"resultType": "scalar", "result": [0, "1"]}}"#;
    let ((server, _), (hook, alerts)) = (pki.serve("server", one), pki.serve("server", ""));
    let [ca, other] = ["ca.pem", "other-ca.pem"].map(|it| format!("tls.ca = {:?}", pki.path(it)));
    let rules = "track = [{ metric = 'good', target = 1, per_worker = true }, \
                 { metric = 'bad', target = 1, per_worker = true }]";
    let queuepace = rig.run_file(&format!(
        "{}[metrics]
         good.prometheus = {{ url = 'https://{server}', query = '1', {ca} }}
         bad.prometheus = {{ url = 'https://{server}', query = '1', {other} }}
         [alerts]
         webhook = [{{ url = 'https://{hook}/good', scaling = true, {ca} }},
                    {{ url = 'https://{hook}/bad', scaling = true }}]",
        rig.pool(&rig.queue("orders"), rules, "")
    ));

    queuepace.until("the one value is used", |pool| {
        pool.workers.running == 1 && pool.warns("not signed")
    });
    eventually("the one webhook is told", || alerts.lock().unwrap().contains("0 → 1 workers"));
    eventually("the other is named", || {
        queuepace.log().contains("webhook 2, which cannot be reached, as its certificate is not")
    });
    assert!(!alerts.lock().unwrap().contains("/bad"));
}

/// An engine of its own, in a network namespace of its own, that asks for a client certificate.
struct StrictEngine {
    process: Child,
    /// Leads to its port.
    address: SocketAddr,
    socket: String,
    _folder: tempfile::TempDir,
}

impl StrictEngine {
    fn start(pki: &Pki) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let (root, pki) = (folder.path().display(), pki.path(""));
        // With its own mounts and processes too, nothing of it outlasts `unshare`.
        let script = format!(
            "ip link set lo up; mount -t tmpfs none /run; echo {{}} >{root}/daemon.json
             exec timeout 600 dockerd --config-file {root}/daemon.json --data-root {root}/data --bridge none \
                 --iptables=false -H unix://{root}/sock -H tcp://127.0.0.1:2376 --tlsverify \
                 --tlscacert {pki}ca.pem --tlscert {pki}server.pem --tlskey {pki}server.key"
        );
        let mut command = Command::new("unshare");
        command.args(["--net", "--pid", "--mount-proc", "--kill-child", "sh", "-ec", &script]);
        let process = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let (listener, pid) = (TcpListener::bind("127.0.0.1:0").unwrap(), process.id().to_string());
        let (address, socket) = (listener.local_addr().unwrap(), format!("unix://{root}/sock"));
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let relay = "exec 3<>/dev/tcp/127.0.0.1/2376 4<&0; cat <&4 >&3 & cat <&3; kill $!";
                let mut command = Command::new("nsenter");
                command
                    .args(["--net", "--target", &pid, "bash", "-c", relay])
                    .stderr(Stdio::null());
                command
                    .stdin(OwnedFd::from(client.try_clone().unwrap()))
                    .stdout(OwnedFd::from(client));
                thread::spawn(move || command.status());
            }
        });
        let mut engine = Self { process, address, socket, _folder: folder };
        eventually("the engine is up", || {
            assert!(engine.process.try_wait().unwrap().is_none(), "dockerd ended: it needs root");
            Outcome::of(Command::new("docker").args(["-H", &engine.socket, "info"])).code == Some(0)
        });
        engine
    }
}

impl Drop for StrictEngine {
    fn drop(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}

#[test]
fn a_remote_engine_is_reached_by_the_variables_or_by_a_context_and_each_mistake_is_named() {
    let (pki, rig) = (Pki::new(), Rig::new());
    let engine = StrictEngine::start(&pki);
    let load = format!("docker save {} | docker -H {} load", images::worker(), engine.socket);
    output(Command::new("sh").args(["-ec", &load]));
    let pool = "network = 'none'\ncommand = 'worker'";
    rig.write_settings(&rig.pool(&rig.queue("orders"), "sla = '5s'\nmin = 2", pool));
    let host = format!("tcp://{}", engine.address);
    let by_variables = |subcommand, host: &str, files: [&str; 3]| {
        for (from, to) in files.into_iter().zip(["ca.pem", "cert.pem", "key.pem"]) {
            fs::copy(pki.path(from), rig.folder().join(to)).unwrap();
        }
        let mut command = rig.command(subcommand);
        command.env("DOCKER_HOST", host).env("DOCKER_TLS_VERIFY", "1");
        command.env("DOCKER_CERT_PATH", rig.folder());
        command
    };
    let right = ["ca.pem", "client.pem", "client.key"];

    for (host, files, words) in [
        (&host, ["other-ca.pem", "client.pem", "client.key"], "not signed by a trusted authority"),
        (&host.replace("127.0.0.1", "localhost"), right, "is for another name"),
        (&host, ["ca.pem", "client.pem", "server.key"], "is not the key of the certificate"),
        (&host, ["ca.pem", "expired.pem", "expired.key"], "expired"),
    ] {
        let outcome = Outcome::of(&mut by_variables("check", host, files));
        assert!(outcome.code == Some(1) && outcome.stderr.contains(words), "{words}: {outcome:?}");
    }

    let running = || docker(&["-H", &engine.socket, "ps", "--quiet"]).lines().count();
    let mut queuepace = rig.start(by_variables("run", &host, right));
    eventually("the workers run there", || running() == 2);
    queuepace.stop("TERM");
    assert_eq!(rig.workers(), []);

    let [config, ca, cert, key] =
        ["docker", "ca.pem", "client.pem", "client.key"].map(|it| pki.path(it));
    let endpoint = format!("--docker=host={host},ca={ca},cert={cert},key={key}");
    docker(&["--config", &config, "context", "create", "far", &endpoint]);
    docker(&["--config", &config, "context", "use", "far"]);
    output(rig.command("down").env("DOCKER_CONFIG", &config).env_remove("DOCKER_HOST"));
    assert_eq!(running(), 0);
}
