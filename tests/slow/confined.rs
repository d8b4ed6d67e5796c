//! queuepace with no more than docs/security.md says that it needs.

use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::thread;

use reqwest::Method;
use serde_json::{Value, json};

use crate::support::*;

fn page() -> String {
    fs::read_to_string(format!("{ROOT}/docs/security.md")).unwrap()
}

fn engine_socket() -> String {
    let host = docker(&["context", "inspect", "--format", "{{.Endpoints.docker.Host}}"]);
    host.trim_start_matches("unix://").into()
}

/// A socket that passes on only the documented calls that end in none of `except`, and the calls
/// that it has refused.
fn allow_list(socket: &Path, except: &[&str]) -> Arc<Mutex<Vec<String>>> {
    let (listener, refused) =
        (UnixListener::bind(socket).unwrap(), Arc::<Mutex<Vec<_>>>::default());
    let (page, engine, noted) = (page(), engine_socket(), refused.clone());
    let is_call = |code: &&str| {
        ["GET /", "HEAD /", "POST /", "PUT /", "DELETE /"].iter().any(|it| code.starts_with(it))
    };
    let allowed = Vec::from_iter(
        page.split('`')
            .filter(is_call)
            .filter(|call| !except.iter().any(|end| call.ends_with(end)))
            .map(String::from),
    );
    let pass = move |mut client: UnixStream| {
        let (mut request, mut line) = (BufReader::new(client.try_clone()?), String::new());
        request.read_line(&mut line)?;
        let (method, path) = line.split_once(' ').unwrap_or_default();
        let path = path.split(['?', ' ']).next().unwrap_or_default();
        let path =
            path.strip_prefix("/v1.").map_or(path, |it| it.trim_start_matches(char::is_numeric));
        let call = format!("{method} {path}");
        let fits = |it: &String| match it.split_once('*') {
            Some((start, end)) => call.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
            None => call == *it,
        };
        if !allowed.iter().any(fits) {
            noted.lock().unwrap().extend(Some(call).filter(|_| !line.is_empty()));
            return client.write_all(b"HTTP/1.1 403 Forbidden\r\n\r\n");
        }
        // One request for each connection, so that each is looked at.
        let mut engine = UnixStream::connect(&engine)?;
        write!(engine, "{line}Connection: close\r\n")?;
        let mut to = engine.try_clone()?;
        thread::spawn(move || io::copy(&mut request, &mut to).and(to.shutdown(Shutdown::Both)));
        io::copy(&mut engine, &mut client).and(client.shutdown(Shutdown::Both))
    };
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let pass = pass.clone();
            thread::spawn(move || pass(client));
        }
    });
    refused
}

#[test]
fn the_image_scales_as_an_ordinary_user_with_the_least_permissions_and_keeps_its_state() {
    const AWKWARD: &str = "p@ss/w#rd?100%41 ";
    let rig = Rig::new();
    let (orders, refunds) = (rig.queue("orders"), rig.queue_of_type("refunds", "quorum"));
    let page = page();
    let line = page.lines().find(|line| line.contains("set_permissions")).unwrap();
    let [.., configure, write, read] = &shell_words::split(line).unwrap()[..] else { panic!() };
    let user = &rig.project;
    rig.broker.put(&format!("users/{user}"), json!({ "password": AWKWARD, "tags": "monitoring" }));
    let least = json!({ "configure": configure, "write": write, "read": read });
    rig.broker.put(&format!("permissions/{}/{user}", rig.vhost), least);

    let socket = rig.folder().join("engine.sock");
    let refused = allow_list(&socket, &[]);
    fs::set_permissions(&socket, PermissionsExt::from_mode(0o660)).unwrap();
    let group = fs::metadata(&socket).unwrap().gid();
    rig.write("password", &format!("{AWKWARD}\n"));
    let rules = "track = [{ metric = 'backlog_per_worker', target = 1, scale_in_after = '2s' }]";
    let networks = format!("network = ['{}', '{}_default']", rig.broker.network, rig.project);
    rig.write("pools.toml", &rig.pool(&refunds, &format!("max = 2\n{rules}"), &networks));
    let url = format!("amqp://{user}:$${{file:/run/secrets/password}}@rabbitmq/{}", rig.vhost);
    let file = json!({
        "services": {
            "queuepace": {
                "image": images::queuepace(),
                "read_only": true,
                "cap_drop": ["ALL"],
                "security_opt": ["no-new-privileges"],
                "user": format!("65532:{group}"),
                "environment": { "QUEUEPACE_BROKER": url, "QUEUEPACE_CONFIG": "/pools.toml" },
                "secrets": ["password"],
                "networks": ["default", "broker"],
                "volumes": ["./engine.sock:/var/run/docker.sock", "./pools.toml:/pools.toml:ro",
                            "state:/var/lib/queuepace"],
            },
            "worker": {
                "image": images::worker(),
                "environment": ([&orders.worker_env()[..], &["REPORT=1".into()]].concat()),
                "networks": ["broker"],
                "stop_grace_period": "5m",
                "labels": { "queuepace.queue": "orders", "queuepace.min": "0",
                            "queuepace.max": "2", "queuepace.rules": rules },
            },
        },
        "networks": { "broker": { "name": rig.broker.network, "external": true } },
        "secrets": { "password": { "file": "password" } },
        "volumes": { "state": {} },
    });
    let compose = rig.compose("v5", &file.to_string());
    let ask = |line: &str| {
        wait_for(line, || {
            let line = format!("exec -T queuepace queuepace {line} --json");
            serde_json::from_str::<Value>(&Outcome::of(&mut compose.command(&line)).stdout).ok()
        })
    };

    compose.run("up --detach");
    [&orders, &refunds].iter().for_each(|queue| queue.send(20, secs(1)));

    eventually("both pools grow", || orders.consumers() == 2 && refunds.consumers() == 2);
    [&orders, &refunds].iter().for_each(|queue| drop(queue.all_done_once()));
    eventually("both are back at zero", || orders.consumers() + refunds.consumers() == 0);
    let (status, check) = (ask("status"), ask("check"));
    assert_eq!([&status["warnings"], &check["warnings"], &check["errors"]], [&json!([]); 3]);
    assert_eq!(status["role"], "leader");
    assert_eq!(status["pools"][1]["critical_time"]["source"], "reported", "{status}");

    rig.broker
        .put(&format!("users/{user}"), json!({ "password": "rotated", "tags": "monitoring" }));
    rig.write("password", "rotated\n");
    rig.broker.api(Method::DELETE, &format!("connections/username/{user}"), Value::Null).unwrap();
    eventually("it logs in with the new password, and no restart", || {
        compose.run("logs queuepace").matches("connected broker=").count() > 1
    });

    let link = compose.run("exec -T queuepace queuepace dashboard");
    compose.run("up --detach --force-recreate --no-deps queuepace");
    let events = ask("history refunds")["events"].take();
    assert!(events.as_array().unwrap().iter().any(|event| event["to"] == 2), "{events}");
    ask(&format!("pause --token {}", link.split_once("#token=").unwrap().1));
    assert_eq!(*refused.lock().unwrap(), [""; 0]);
}

#[test]
fn a_service_is_scaled_with_a_warning_where_its_files_may_not_be_read() {
    let rig = Rig::new();
    let queue = rig.queue("orders");
    let _compose = compose_service::up(&rig, "v5", &queue, compose_service::on_one_network());
    let socket = rig.folder().join("engine.sock");
    allow_list(&socket, &["/changes", "/archive"]);
    rig.write_settings("[pools.orders]\nsla = '60s'\nmin = 2\ncompose.service = 'worker'");
    let mut command = rig.command("run");
    command.env("DOCKER_HOST", format!("unix://{}", socket.display()));

    let queuepace = rig.start(command);

    eventually("two work", || queue.consumers() == 2);
    queuepace.until("it warns", |pool| pool.warns("forbids GET /containers/*/changes"));
}
