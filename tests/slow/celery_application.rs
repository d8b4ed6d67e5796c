//! A Celery application as people deploy it with Compose, with only the two labels added.

use std::process::Command;
use std::{fs, thread};

use itertools::Itertools;
use serde_json::json;

use crate::support::*;

const SLA_SECONDS: f64 = 60.0;
/// The lengths of the jobs of one burst, in seconds. It is sent twice over.
const BURST: [f64; 15] =
    [0.05, 0.05, 0.05, 0.05, 0.1, 0.2, 0.5, 0.5, 1.0, 1.0, 2.0, 3.0, 5.0, 8.0, 20.0];
/// Like many entrypoints, it does not `exec` the worker.
const ENTRYPOINT: &str = r#"set -e
until [ -e "/data/schema-$EDITION" ]; do sleep 1; done
python3 -m celery --app celery_defaults worker --loglevel info
"#;

struct Application<'a> {
    rig: &'a Rig,
    sent: usize,
}

impl<'a> Application<'a> {
    /// Writes the Compose file. The migration takes 5 s, and creates the edition's schema if it works.
    fn release(&self, edition: u32, migration_works: bool) -> Compose<'a> {
        let rig = self.rig;
        let service = |command: &[&str]| {
            json!({
                "image": images::python(),
                "command": command,
                "environment": {
                    "AMQP_URL": rig.url(),
                    "EDITION": edition.to_string(),
                    "PYTHONPATH": "/packages:/programs",
                    "RECORD_FILE": "/data/jobs",
                },
                "volumes": [format!("{ROOT}/tests/support/python:/programs:ro"), ".:/data"],
                "restart": "unless-stopped",
            })
        };
        let last_step = if migration_works { ": >/data/schema-$$EDITION" } else { "exit 1" };
        let mut migrator = service(&["bash", "-c", &format!("sleep 5; {last_step}")]);
        migrator["restart"] = json!("no");
        let mut worker = service(&["bash", "/data/worker.sh"]);
        worker["labels"] =
            json!({ "queuepace.queue": "celery", "queuepace.sla": format!("{SLA_SECONDS}s") });
        let beat = service(&[
            "python3",
            "-m",
            "celery",
            "--app=celery_defaults",
            "beat",
            "--schedule=/tmp/beat",
        ]);
        rig.write("worker.sh", ENTRYPOINT);
        let file = json!({
            "services": { "migrator": migrator, "worker": worker, "beat": beat },
            "networks": { "default": { "name": rig.broker.network, "external": true } },
        });
        rig.compose("v5", &file.to_string())
    }

    fn send_burst(&mut self) {
        let lengths = BURST.repeat(2);
        let mut command = Command::new(tool("python"));
        command.args(["-B", &format!("{ROOT}/tests/support/python/celery_defaults.py")]);
        command.arg(self.sent.to_string()).args(lengths.iter().map(f64::to_string));
        output(command.env("AMQP_URL", self.rig.url()));
        self.sent += lengths.len();
    }

    /// The jobs' own record, once each job that was sent has run to its end exactly once.
    #[track_caller]
    fn all_done_once(&self) -> Vec<Record> {
        let records = wait_for(&format!("{} jobs are finished", self.sent), || {
            let text = fs::read_to_string(self.rig.folder().join("jobs")).ok()?;
            let records = text.lines().map(|line| serde_json::from_str::<Record>(line).ok());
            records.collect::<Option<Vec<_>>>().filter(|records| records.len() >= self.sent)
        });
        assert!(records.len() == self.sent && records.iter().map(|it| it.id).all_unique());
        records
    }

    /// Deploys as the docs say, and sends a burst every 30 s meanwhile.
    fn deploy_under_load(&mut self, queuepace: &Daemon, edition: u32, migration_works: bool) {
        let rig = self.rig;
        let mut prepare = rig.command("prepare-deploy");
        prepare.args(["--url", &queuepace.url]);
        self.send_burst();
        thread::sleep(secs(5));
        self.under_load(&mut prepare);
        self.under_load(&mut self.release(edition, migration_works).command("up -d"));
    }

    fn under_load(&mut self, command: &mut Command) {
        let mut child = command.spawn().unwrap();
        for second in 0.. {
            if let Some(status) = child.try_wait().unwrap() {
                return assert!(status.success(), "{command:?}");
            }
            if second % 30 == 5 {
                self.send_burst();
            }
            thread::sleep(secs(1));
        }
    }
}

#[test]
fn no_task_is_lost_to_bursts_a_deploy_a_failed_migration_or_a_restart() {
    let _alone = run_alone();
    let rig = Rig::new();
    let mut application = Application { rig: &rig, sent: 0 };
    let compose = application.release(1, true);
    compose.run("up -d");
    let mut queuepace = rig.run_file("");
    let only_edition_runs = |edition: u32| {
        let is_current = |worker: &Container| {
            let variables = worker.try_inspect().map(|it| it["Config"]["Env"].to_string());
            variables.is_some_and(|it| it.contains(&format!("EDITION={edition}")))
        };
        compose.running("worker").iter().all(is_current)
    };
    queuepace.until("a worker consumes", |pool| pool.workers.running > 0);
    application.send_burst();
    let before_deploy = application.all_done_once().len();

    application.deploy_under_load(&queuepace, 2, true);
    application.send_burst();
    eventually("edition 2 has taken over", || only_edition_runs(2));
    let p95 = percentile(&application.all_done_once()[before_deploy..], 95);
    println!("p95 through the deploy: {p95} s of {} jobs", application.sent - before_deploy);
    assert!(p95 < SLA_SECONDS, "p95 was {p95} s");

    application.deploy_under_load(&queuepace, 3, false);
    application.send_burst();
    thread::sleep(secs(15));
    println!("{}", queuepace.log());
    assert_eq!(queuepace.stop("TERM"), Some(0));
    let queuepace = rig.run_file("");
    thread::sleep(secs(15));
    application.release(3, true).run("up -d migrator");
    application.send_burst();
    application.all_done_once();
    eventually("edition 3 has taken over", || only_edition_runs(3));

    assert!(rig.folder().join("jobs.cleaned-up").exists() && compose.running("beat").len() == 1);
    compose.run("stop beat");
    eventually("the pool is back at its minimum", || compose.running("worker").len() == 1);
    println!("{} jobs\n{}", application.all_done_once().len(), queuepace.log());
    assert_eq!(rig.ask(&queuepace, "history --kind exit")["events"], json!([]));
}
