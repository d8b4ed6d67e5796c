//! `queuepace simulate`, as a user runs it.

use std::{fs, path::Path};

use assert_cmd::cargo::cargo_bin_cmd;
use serde_json::Value;

fn simulate(folder: &Path, line: &str) -> std::process::Output {
    let words = shell_words::split(line).unwrap();
    cargo_bin_cmd!("queuepace").current_dir(folder).arg("simulate").args(words).output().unwrap()
}

fn json(folder: &Path, line: &str) -> Value {
    let output = simulate(folder, &format!("{line} --json"));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn it_runs_with_nothing_and_draws_a_plot() {
    let folder = tempfile::tempdir().unwrap();
    let result = json(folder.path(), "--plot run.svg --cost-per-hour 3600");
    assert_eq!(result["sla_kept"], true);
    assert!(
        (result["cost"].as_f64().unwrap() - result["worker_seconds"].as_f64().unwrap()).abs()
            < 1e-6
    );
    assert!(result["worker_seconds"].as_f64() < result["fixed"]["worker_seconds"].as_f64());
    assert!(
        fs::read_to_string(folder.path().join("run.svg")).unwrap().contains("SLA: p95 &lt; 15s")
    );
}

#[test]
fn a_trace_is_played_as_it_is_written() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("t.csv"), "offset_s,work\n0,1\n0,2\n10,0.5\n").unwrap();
    let result = json(folder.path(), "--trace t.csv --service-time 2s --sla 5s --min 1 --max 1");
    // The second message waits for the first, and is the late one.
    assert_eq!((&result["messages"], &result["late"]), (&3.into(), &1.into()));
    assert_eq!((&result["busy_seconds"], &result["worker_seconds"]), (&7.0.into(), &11.0.into()));
    assert_eq!(result["fixed"]["peak_workers"], 2);
}

#[test]
fn a_trace_that_a_spreadsheet_saved_as_unicode_text_is_the_same_trace() {
    let folder = tempfile::tempdir().unwrap();
    let saved = "\u{feff}Offset_s\tCount\r\n0\t7\r\n5\t2\r\n".encode_utf16();
    fs::write(folder.path().join("t.txt"), Vec::from_iter(saved.flat_map(u16::to_le_bytes)))
        .unwrap();
    assert_eq!(json(folder.path(), "--trace t.txt")["messages"], 9);
}

#[test]
fn a_pool_of_a_file_follows_its_rules_and_its_schedule() {
    let folder = tempfile::tempdir().unwrap();
    let file = "[pools.mail]\ndocker.image = 'w'\nmax = 30\n\
                track = [{ metric = 'backlog_per_worker', target = 5 }]\n\
                profile = [{ name = 'rush', days = 'mon', from = '08:00', to = '08:30', \
                timezone = 'UTC', min = 20 }]";
    fs::write(folder.path().join("queuepace.toml"), file).unwrap();
    let result = json(folder.path(), "mail --pattern steady --at 2027-01-04T07:45Z --series s.csv");
    assert!(result["late"].is_null() && result["fixed"].is_null());
    let series = fs::read_to_string(folder.path().join("s.csv")).unwrap();
    let running = |second: usize| -> u32 {
        series.lines().nth(1 + 2 * second).unwrap().split(',').nth(5).unwrap().parse().unwrap()
    };
    assert!((1..10).contains(&running(600)) && (1..10).contains(&running(3500)));
    assert_eq!((running(900), running(2690)), (20, 20));
}

#[test]
fn an_sla_that_service_time_alone_misses_is_said_to_be_so() {
    let result = json(Path::new("."), "--sla 1s --service-time 2s --duration 5m");
    assert!(result["warnings"][0].as_str().unwrap().contains("service time alone is over 1 s"));
    assert!(result["sla_kept"] == false && result["fixed"].is_null());
}

#[test]
fn bad_input_is_named_and_exits_with_two() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("t.csv"), "offset_s;count\n0;3\n5;many\n").unwrap();
    for (line, message) in [
        ("--trace t.csv", "t.csv: row 3: `many` is no count"),
        ("--trace none.csv", "cannot read none.csv"),
        ("--rate 1e9", "a run takes up to 200 million"),
        ("--concurrency 8 --prefetch 2", "raise --prefetch"),
        ("--min 5 --max 2", "min (5) is above max (2)"),
        ("--startup 3", "has no unit"),
    ] {
        let output = simulate(folder.path(), line);
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(2) && error.contains(message), "{line}: {error}");
    }
}
