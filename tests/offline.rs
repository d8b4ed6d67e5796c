//! The commands that need no broker, on the files and snippets that users are shown.

#[path = "offline/pages.rs"]
mod pages;

use std::{fs, path::Path};

use assert_cmd::Command;
use serde_json::{Value, json};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(Path::new(ROOT).join(path)).unwrap()
}

/// Runs in the folder of the examples, with no variable but those given.
fn queuepace(line: &str, variables: &[(&str, &str)]) -> (Option<i32>, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_queuepace"));
    command.current_dir(format!("{ROOT}/examples/settings")).env_clear();
    command.envs(variables.iter().copied()).args(shell_words::split(line).unwrap());
    let output = command.output().unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

fn what_if(line: &str) -> Value {
    let (code, text) = queuepace(&format!("what-if {line} --json"), &[]);
    assert_eq!(code, Some(0), "{line}: {text}");
    serde_json::from_str(&text).unwrap()
}

#[test]
fn every_example_passes_check_without_a_warning() {
    let files = Vec::from_iter(fs::read_dir(format!("{ROOT}/examples/settings")).unwrap());
    assert!(files.len() >= 6);
    for file in files {
        let line = format!("check --offline --config {:?}", file.unwrap().path());
        let (code, text) = queuepace(&line, &[("RABBITMQ_PASSWORD", "secret")]);
        // A date in an example passes one day.
        let mut warnings = text.lines().filter(|line| line.starts_with("warning"));
        assert!(
            code == Some(0) && warnings.all(|it| it.contains("end has passed")),
            "{line}: {text}"
        );
    }
}

#[test]
fn what_if_answers_with_no_broker_and_no_secret() {
    for (line, desired) in [
        ("orders -c tracking.toml --workers 10 --set backlog=1500 cpu=40%", 15),
        ("orders -c tracking.toml --workers 10 --set backlog_per_worker=150", 15),
        ("orders -c tracking.toml --workers 10 --set backlog=500 --set cpu=10", 5),
        ("orders -c tracking.toml --workers 10 --set backlog=500", 10),
        ("orders -c steps.toml --workers 10 --set critical_time_p95=5s utilization=100%", 13),
        ("orders -c steps.toml --workers 1", 4),
        ("render -c metrics.toml --workers 2 --set http_queue=120 disk_queue=1", 6),
        ("mail -c metrics.toml --workers 0 --set pools.invoices.workers=9", 3),
        ("orders --workers 1 --set backlog=310 service_time=80ms", 5),
        ("orders --workers 1 --set arrival_rate=600/min service_time=0.75s", 8),
        ("orders --workers 2 --set backlog=100 critical_time_p95=10s", 4),
        ("orders --workers 7 --set backlog=0", 0),
        ("orders --workers 0 --set backlog=100", 1),
        ("orders --workers 3 --set critical_time_p95=1m", 4),
        ("orders --workers 3 --set critical_time_p95=1s", 3),
    ] {
        assert_eq!(what_if(line)["desired"], desired, "{line}");
    }
    assert_eq!(
        what_if("orders -c schedules.toml --workers 2 --set backlog=0 --at 2027-01-04T09:00+01:00"),
        json!({
            "desired": 10,
            "profile": "office-hours",
            "reasons": ["there is no message", "the minimum is 10"],
        }),
    );
}

#[test]
fn what_if_takes_one_step_and_says_where_further_ones_lead() {
    for (line, desired, end) in [
        ("steps.toml --set critical_time_p95=3s utilization=100%", 11, Some(30)),
        // The same work makes 5 workers 40% busy, which is no longer below the threshold.
        ("steps.toml --set critical_time_p95=1s utilization=20%", 9, Some(5)),
        ("steps.toml --set critical_time_p95=1s utilization=39%", 9, None),
        ("tracking.toml --set backlog_per_worker=150 cpu=140%", 20, None),
    ] {
        let answer = what_if(&format!("orders --workers 10 -c {line}"));
        let text = answer.to_string();
        let further = text.split_once("further steps lead to ");
        let further = further.map(|(_, rest)| rest.split(' ').next().unwrap().parse().unwrap());
        assert_eq!((&answer["desired"], further), (&json!(desired), end), "{line}");
    }
}

#[test]
fn what_if_says_what_an_sla_lacks_and_guesses_nothing() {
    let answer = what_if("orders --workers 3 --set backlog=5000");
    assert_eq!(answer["desired"], 3);
    assert!(answer["reasons"][0].as_str().unwrap().contains("set service_time"), "{answer}");
}

#[test]
fn a_mistake_in_what_if_is_named_with_its_remedy() {
    for (line, remedy) in [
        ("order --workers 1", "did you mean `orders`?"),
        ("orders --workers 1 --set backlg=5", "did you mean `backlog`?"),
        ("orders --workers 1 --set backlog", "write METRIC=VALUE"),
        ("orders --workers 1 --set backlog=-5", "never below zero"),
        ("orders --workers 1 --set oldest_age=5", "such as 500ms"),
        ("orders --workers 1 --at 04-01-27", "like 2027-11-26 08:00"),
    ] {
        let (code, text) = queuepace(&format!("what-if {line}"), &[]);
        assert!(code == Some(2) && text.contains(remedy), "{line}: {text}");
    }
}

#[test]
fn an_sla_and_a_rule_neither_drive_each_other_up_nor_keep_each_other_from_scaling_in() {
    let folder = tempfile::tempdir().unwrap();
    let [file, trace, series] = ["q.toml", "t.csv", "s.csv"].map(|name| folder.path().join(name));
    // Twenty workers' load, then four workers', and then silence up to a last message.
    let counts = (0..900).map(|second| format!("{second},{}\n", if second < 300 { 20 } else { 4 }));
    fs::write(&trace, format!("offset_s,count\n{}1200,1\n", String::from_iter(counts))).unwrap();
    let (out, back) = ("{ when = '> 80%', change = '+2' }", "{ when = '< 40%', change = '-2' }");
    for rule in [
        "track = [{ metric = 'backlog_per_worker', target = 100 }]",
        "track = [{ metric = 'utilization', target = '70%' }]",
        "track = [{ metric = 'critical_time_p99', target = '8s' }]",
        "step = [{ metric = 'critical_time_p95', steps = [{ when = '>= 4s', change = '+30%' }] }]",
        &format!("step = [{{ metric = 'utilization', steps = [{out}, {back}] }}]"),
    ] {
        let pool = format!("[pools.p]\ndocker.image = 'w'\nsla = '5s'\nmax = 200\n{rule}");
        fs::write(&file, pool).unwrap();
        let line = format!("simulate p -c {file:?} --trace {trace:?} --series {series:?}");
        assert_eq!(queuepace(&line, &[]).0, Some(0), "{rule}");
        let rows = read(&series);
        let running = |second: usize| -> u32 {
            rows.lines().nth(1 + 2 * second).unwrap().split(',').nth(5).unwrap().parse().unwrap()
        };
        let counts = [290, 890, 1190].map(running);
        assert!(matches!(counts, [20..=45, 4..=12, 0]), "{rule}: {counts:?}");
    }
}

#[test]
fn the_committed_schema_is_current() {
    let current = queuepace("schema", &[]).1 == read("docs/queuepace.schema.json");
    assert!(current, "run: cargo run -- schema > docs/queuepace.schema.json");
}

#[test]
fn the_pages_on_settings_and_rules_have_every_key() {
    let schema: Value = serde_json::from_str(&queuepace("schema", &[]).1).unwrap();
    let pages = read("docs/settings.md") + &read("docs/rules.md");
    let tables = schema["definitions"].as_object().unwrap().values().chain([&schema]);
    for key in
        tables.filter_map(|table| table["properties"].as_object()).flat_map(|keys| keys.keys())
    {
        let forms =
            [format!("`{key}`"), format!(".{key}`"), format!("`{key}."), format!("`[{key}")];
        assert!(forms.iter().any(|form| pages.contains(form)), "`{key}` is in neither page");
    }
}

#[test]
fn completions_know_the_commands_and_their_flags() {
    for shell in ["bash", "zsh", "fish"] {
        let script = queuepace(&format!("completions {shell}"), &[]).1;
        assert!(script.contains("resume") && script.contains("above-max"), "{shell}");
    }
}

#[test]
fn a_command_that_waits_says_so_on_a_terminal_and_only_there() {
    // It takes connections and never answers.
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = silent.local_addr().unwrap();
    let program = env!("CARGO_BIN_EXE_queuepace");
    for (line, text) in [
        (format!("watch --once --broker amqp://{address}"), "watching the broker"),
        (format!("status --url {address}"), "asking the running queuepace"),
    ] {
        let shown = |suffix: &str| {
            let line = format!("timeout --foreground 2 '{program}' {line} {suffix}");
            let mut terminal = Command::new("script");
            let output = terminal.env("TERM", "xterm").args(["-qc", &line, "/dev/null"]).output();
            String::from_utf8_lossy(&output.unwrap().stdout).contains(text)
        };
        assert!(shown("") && !shown("2>&1 | cat"), "{line}");
    }
}

#[test]
fn watch_takes_the_broker_from_the_settings_file() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "broker.url = 'amqp://127.0.0.1:1'").unwrap();
    let (code, text) = queuepace(&format!("watch --config {:?}", file.path()), &[]);
    assert!(code == Some(1) && text.contains("the broker at amqp://127.0.0.1:1"), "{text}");
}
