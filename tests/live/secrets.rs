//! A password in each place that takes one, and each place where it must not show.

use std::fs;
use std::path::Path;
use std::sync::{Arc, Mutex};

use axum::{Router, extract::Request, http::StatusCode};
use serde_json::json;

use crate::support::*;

/// Each password is this and the name of its place, so a leak tells where it came from.
const MARK: &str = "planted";

#[track_caller]
fn assert_clean(what: &str, text: &str) {
    let leak = text.lines().find(|line| line.contains(MARK) || line.contains(PASSWORD));
    assert!(leak.is_none(), "{what} shows a password: {leak:?}");
}

fn assert_files_clean(folder: &Path) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        match fs::read(&path) {
            Ok(bytes) => {
                assert_clean(&path.display().to_string(), &String::from_utf8_lossy(&bytes))
            }
            Err(_) if path.is_dir() => assert_files_clean(&path),
            Err(_) => {}
        }
    }
}

/// A server that refuses every request and quotes it, as careless ones do, and the bodies it got.
fn echoing_server() -> (String, Arc<Mutex<String>>) {
    let bodies = Arc::<Mutex<String>>::default();
    let heard = bodies.clone();
    let address = serve(Router::new().fallback(async move |request: Request| {
        let (head, body) = request.into_parts();
        let body = axum::body::to_bytes(body, 1 << 20).await.unwrap();
        *heard.lock().unwrap() += &String::from_utf8_lossy(&body);
        let quote = format!("{} {:?}", head.uri, head.headers["authorization"]);
        let status = if body.is_empty() { StatusCode::OK } else { StatusCode::FORBIDDEN };
        (status, axum::Json(json!({ "status": "error", "error": quote, "name": [quote] })))
    }));
    (address.to_string(), bodies)
}

#[test]
fn no_planted_password_shows_anywhere_with_right_or_wrong_settings() {
    let (rig, (echo, alerts)) = (Rig::new(), echoing_server());
    let (queue, host, vhost, user) =
        (rig.queue("orders"), rig.broker.address, &rig.vhost, &rig.project);
    let account = json!({ "password": "planted/broker", "tags": "monitoring" });
    rig.broker.put(&format!("users/{user}"), account);
    rig.permit(user);
    rig.write("password", "planted/broker\n");
    rig.write("workers.env", "A=planted-env-file\n");
    let env = "env_file = 'workers.env'\nenv = { B = 'planted-env', C = '${VARIABLE}' }
               sizes = [{ weight = 1, env = { D = 'planted-size' } }]";
    let rules =
        "sla = '5s'\nmin = 1\ntrack = [{ metric = 'a', target = 1 }, { metric = 'b', target = 1 }]";
    let elsewhere = |name: &str, broker: &str| {
        rig.pool(&rig.queue(name), &format!("sla = '5s'\nbroker = '{broker}'"), "")
    };
    let settings = format!(
        "http.token = 'planted-token'
         [broker]
         url = 'amqp://{user}:${{file:password}}@{host}/{vhost}'
         prometheus_url = 'http://u:planted-plugin@{host}:15692'
         [brokers.refusing]
         url = 'amqp://{user}:planted-wrong@{host}:1,{host}/{vhost}'
         [brokers.blind]
         url = '{}'
         management_url = ['http://u:planted-api@{host}:15672', 'http://{echo}/?key=planted-key']
         prometheus_url = 'http://u:planted-quoted@{echo}/?key=planted-plugin-key'
         [metrics]
         a.prometheus = {{ url = 'http://{echo}', query = 'a', token = 'planted-bearer' }}
         b.prometheus = {{ url = 'http://u:planted-query@{echo}/?key=planted-query-key', query = 'b' }}
         [alerts]
         after = '1s'
         webhook = [{{ url = 'http://u:planted-hook@{echo}/planted-path', scaling = true }},
                    {{ url = 'https://{echo}/planted-unreachable', scaling = true }}]
         {}{}{}{}",
        rig.url(),
        rig.pool(&queue, rules, env),
        rig.pool(&rig.queue("broken"), "sla = '5s'\nmin = 1", "command = 'none'\nenv.E = 'planted-e'"),
        elsewhere("refused", "refusing"),
        elsewhere("unseen", "blind"),
    );
    let command = |line: &str| {
        let words = shell_words::split(line).unwrap();
        let mut command = rig.command(&words[0]);
        command.args(&words[1..]).env_remove("QUEUEPACE_BROKER").env("QUEUEPACE_LOG", "debug");
        command.env("VARIABLE", "planted-variable").env("QUEUEPACE_TOKEN", "planted-token");
        // None of this may go through a proxy, which would see the passwords.
        command
            .env("HTTP_PROXY", format!("http://{host}:1"))
            .env("NO_PROXY", "")
            .env("no_proxy", "");
        command
    };
    let run = |line: &str| {
        let outcome = Outcome::of(&mut command(line));
        assert_clean(line, &outcome.text());
        outcome.code
    };

    // Every way to get a line with a password wrong.
    for line in settings.lines().filter(|line| line.contains(MARK)) {
        let key = line.split('=').next().unwrap();
        let mistakes = [
            ("'", ""),
            ("://", ":/"),
            ("@", "/@"),
            ("@", ":"),
            (key, "unknown "),
            (MARK, "${planted"),
        ];
        for (right, wrong) in mistakes {
            rig.write("queuepace.toml", &settings.replace(line, &line.replacen(right, wrong, 1)));
            run("check --offline");
        }
    }
    rig.write("queuepace.toml", &settings);
    let mut queuepace = rig.start(command("run"));
    queue.send(3, ms(10));
    queue.all_done_once();
    for (pool, words) in [
        ("orders", "does not answer as Prometheus does"),
        ("broken", "Docker says"),
        ("refused", "refused the login"),
        ("unseen", "cannot read the management API"),
    ] {
        queuepace.until_pool(pool, words, |pool| pool.warns(words));
    }
    queuepace.until_pool("orders", "the APIs are read", |pool| pool.in_flight == Some(0.0));
    eventually("an alert is sent", || alerts.lock().unwrap().contains(r#""kind":"alert""#));
    rig.write("queuepace.toml", &settings.replace("planted-token'", "planted-token"));
    eventually("the change is refused", || queuepace.log().contains("not valid TOML"));
    rig.write("queuepace.toml", &settings);

    let url = format!("--url {}", queuepace.url);
    for line in ["status", "status --json", "history", "dashboard", "pause orders"] {
        assert_eq!(run(&format!("{line} {url}")), Some(0), "{line}");
    }
    for line in [
        "check".into(),
        "run --help".into(),
        "status --help".into(),
        format!("resume {url} --token planted-wrong"),
        format!("dashboard --url {}", queuepace.url.replace("//", "//u:planted-url@")),
        "status --url http://u:planted-url/@[".into(),
        format!("watch --broker amqp://{user}:planted-flag@{host}"),
        format!("check --broker amqp://{host} --queue q --image w --sla 5 -e A=planted-flag"),
    ] {
        run(&line);
    }
    for path in ["/", "/metrics", "/api/v1/pools", "/api/v1/history", "/api/v1/overview"] {
        assert_clean(path, &queuepace.get(path).unwrap());
    }
    queuepace.stop("TERM");
    assert_clean("the log", &queuepace.log());
    assert_clean("an alert", &alerts.lock().unwrap());
    assert_files_clean(&rig.folder().join("state"));
}
