//! Which settings count as the same setup.

use std::{cell::Cell, fs, os::unix::fs::symlink};

use clap::Parser;
use serde_json::json;
use tempfile::TempDir;

use super::*;
use crate::config::Flags;

#[derive(Parser)]
struct CommandLine {
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    flags: Flags,
}

struct Host {
    root: TempDir,
    state: &'static str,
    /// The setups that have workers on the engine.
    on_engine: Vec<Owner>,
    has_workers_of_0_1: bool,
    has_leader: bool,
    lock_attempts: Cell<u32>,
}

impl Surroundings for Host {
    async fn owners_on_engine(&self) -> Vec<FoundOwner> {
        let identities = self.on_engine.iter().map(|owner| owner.identity.clone());
        identities.map(|identity| FoundOwner { identity, has_same_workers: false }).collect()
    }

    async fn has_workers_of_0_1(&self, _project: &str) -> bool {
        self.has_workers_of_0_1
    }

    async fn has_leader(&self, _project: &str) -> bool {
        self.lock_attempts.update(|attempts| attempts + 1);
        self.has_leader
    }
}

impl Host {
    fn new() -> Self {
        Self {
            root: TempDir::new().unwrap(),
            state: "state",
            on_engine: Vec::new(),
            has_workers_of_0_1: false,
            has_leader: false,
            lock_attempts: Cell::new(0),
        }
    }

    fn path(&self, path: &str) -> PathBuf {
        self.root.path().join(path)
    }

    fn link_current_to(&self, folder: &str) {
        fs::create_dir_all(self.path(folder)).unwrap();
        fs::remove_file(self.path("current")).ok();
        symlink(self.path(folder), self.path("current")).unwrap();
    }

    /// Writes a settings file into `folder`, and starts an instance with it and with `flags`.
    async fn run_file(&self, folder: &str, queue: &str, flags: &str) -> Setup {
        let pool =
            format!("pools.work = {{ queue = '{queue}', sla = '5s', docker.image = 'app' }}");
        self.run_text(folder, &pool, flags).await
    }

    async fn run_text(&self, folder: &str, text: &str, flags: &str) -> Setup {
        self.run(&format!("--config {} {flags}", self.write(folder, text).display())).await
    }

    fn write(&self, folder: &str, text: &str) -> PathBuf {
        let file = self.path(folder).join("queuepace.toml");
        fs::create_dir_all(self.path(folder)).unwrap();
        fs::write(&file, text).unwrap();
        file
    }

    async fn run_flags(&self, flags: &str) -> Setup {
        self.run(&format!("--sla 5s {flags}")).await
    }

    async fn run(&self, flags: &str) -> Setup {
        let line = CommandLine::parse_from(format!("queuepace {flags}").split_whitespace());
        let settings = &line.flags.load().unwrap();
        let name = settings.project.as_ref().or(settings.fallback_project.as_ref()).unwrap();
        let fingerprint = Fingerprint::new(settings, name, settings.project.is_none());
        let state = &StateDir(self.path(self.state));
        let lookup = Lookup { settings, state, fingerprint, surroundings: self };
        if line.dry_run { lookup.find_for_dry_run().await } else { lookup.claim().await }
    }

    /// Leaves the state of a pool `work` behind, as 0.1 does.
    fn ran_0_1(&self, project: &str, folder: &str) {
        let state = self.path("state/projects").join(project);
        let file = self.path(folder).join("queuepace.toml");
        fs::create_dir_all(&state).unwrap();
        let pools = json!({ "format": 1, "pools": { "work": { "file": file } } });
        fs::write(state.join("state.json"), pools.to_string()).unwrap();
    }
}

/// Ends an instance, and returns what identifies its setup.
fn stop(setup: Setup) -> (String, String, PathBuf) {
    (setup.owner.identity.id, setup.owner.identity.project, setup.folder)
}

#[track_caller]
fn assert_distinct(first: &Setup, second: &Setup) {
    assert_ne!(first.folder, second.folder);
    let [first, second] = [first, second].map(|setup| &setup.owner.identity);
    assert!(first.project != second.project || !first.is_same_setup(second));
}

const MQ: &str = "--broker amqp://mq";

#[tokio::test]
async fn folders_of_one_name_are_distinct_on_another_vhost_or_broker_or_for_other_queues() {
    for (queue, broker) in [("a", "amqp://mq/staging"), ("a", "amqp://mq2"), ("b", "amqp://mq")] {
        let host = Host::new();
        let staging_flags = format!("--broker {broker}");
        let prod = stop(host.run_file("prod/deploy", "a", MQ).await);
        let staging = stop(host.run_file("staging/deploy", queue, &staging_flags).await);

        let staging_again = host.run_file("staging/deploy", queue, &staging_flags).await;
        let prod_again = host.run_file("prod/deploy", "a", MQ).await;
        assert_distinct(&prod_again, &staging_again);
        assert_eq!((stop(prod_again), stop(staging_again)), (prod, staging));
    }
}

#[tokio::test]
async fn one_file_is_two_setups_on_two_vhosts_or_under_two_given_names() {
    for flags in ["--broker amqp://mq/staging", "--broker amqp://mq --project other"] {
        let host = Host::new();
        let first = stop(host.run_file("deploy", "a", MQ).await);
        let second = host.run_file("deploy", "a", flags).await;
        let first_again = host.run_file("deploy", "a", MQ).await;
        assert_distinct(&first_again, &second);
        assert_eq!(stop(first_again), first);
    }
}

#[tokio::test]
async fn another_address_is_another_broker_only_if_the_setup_is_running_and_does_not_lead_there() {
    let mut host = Host::new();
    let first = stop(host.run_file("deploy", "a", MQ).await);
    let moved = host.run_file("deploy", "a", "--broker amqp://mq2").await;
    assert_eq!(moved.owner.identity.id, first.0);

    assert_distinct(&moved, &host.run_file("deploy", "a", MQ).await);
    host.has_leader = true;
    assert_eq!(host.run_file("deploy", "a", "--broker amqp://mq3").await.folder, moved.folder);
}

#[tokio::test]
async fn a_setup_stays_itself_when_its_link_its_folder_its_queues_or_its_address_change() {
    let host = Host::new();
    host.link_current_to("releases/1");
    let first = stop(host.run_file("current", "a", MQ).await);

    host.link_current_to("releases/2");
    assert_eq!(stop(host.run_file("current", "b", "--broker amqp://mq2").await), first);
    assert_eq!(stop(host.run_file("releases/3", "b", "--broker amqp://mq2").await), first);
    fs::remove_dir_all(host.path("releases")).unwrap();
    assert_eq!(stop(host.run_file("elsewhere", "b", MQ).await), first);

    assert_ne!(stop(host.run_file("unrelated", "c", MQ).await), first);
}

#[tokio::test]
async fn flags_with_other_queues_or_another_address_are_the_same_setup_unless_that_is_running() {
    let host = Host::new();
    let first = stop(host.run_flags(&format!("{MQ} --image app:1 --queue a")).await);
    let more_queues = host.run_flags(&format!("{MQ} --image app:1 --queue b --queue a")).await;
    assert_eq!(Vec::from_iter(&more_queues.owner.former_names.flag_pools), ["a"]);
    assert_eq!(stop(more_queues), first);
    assert_eq!(stop(host.run_flags("--broker amqp://mq2 --image app:2 --queue b").await), first);
    assert_ne!(stop(host.run_flags("--broker amqp://mq2 --image other --queue d").await), first);

    let running = host.run_flags("--broker amqp://mq2 --image app:2 --queue c").await;
    let sibling = host.run_flags("--broker amqp://mq2 --image app:2 --queue e").await;
    assert_distinct(&running, &sibling);
    assert_eq!(stop(running), first);
}

#[tokio::test]
async fn an_instance_with_a_state_folder_of_its_own_finds_its_setup_on_the_engine() {
    let mut host = Host::new();
    host.link_current_to("releases/1");
    let leader = host.run_file("current", "a", MQ).await;
    host.on_engine.push(leader.owner.clone());

    host.state = "other-state";
    host.link_current_to("releases/2");
    let standby = host.run_file("current", "a", MQ).await;

    assert_eq!((standby.owner.project(), standby.owner.stack()), ("1", "2"));
    assert_eq!(standby.owner.identity.id, leader.owner.identity.id);
}

#[tokio::test]
async fn the_state_of_0_1_goes_to_the_setup_whose_file_it_names() {
    let host = Host::new();
    host.ran_0_1("deploy", "prod/deploy");
    fs::create_dir_all(host.path("prod/deploy")).unwrap();
    fs::write(host.path("prod/deploy/queuepace.toml"), "").unwrap();

    let staging = host.run_file("staging/deploy", "a", "--broker amqp://mq/staging").await;
    let prod = host.run_file("prod/deploy", "a", MQ).await;

    assert_distinct(&prod, &staging);
    assert_eq!(prod.folder, host.path("state/projects/deploy"));
    assert!(prod.owner.presumes_unlabelled("work") && !staging.owner.presumes_unlabelled("work"));
}

#[tokio::test]
async fn the_projects_that_0_1_made_of_each_release_become_one() {
    let host = Host::new();
    host.ran_0_1("1", "current");
    host.ran_0_1("2", "current");
    host.link_current_to("releases/3");

    let owner = host.run_file("current", "a", MQ).await.owner;

    let mut projects = owner.former_names.projects.clone();
    projects.insert(owner.project().into());
    assert_eq!(Vec::from_iter(projects), ["1", "2"]);
}

fn compose_pool(service: &str, queue: &str) -> String {
    format!("pools.{queue} = {{ sla = '5s', compose.service = '{service}' }}")
}

#[tokio::test]
async fn files_of_compose_pools_are_one_setup_only_if_they_share_a_queue_or_a_service() {
    let (pool, only_labels) = (compose_pool("worker", "a"), "limits.max_workers = 9".to_owned());
    for (first, second, is_same) in [
        (&pool, &compose_pool("mailer", "b"), false),
        (&pool, &only_labels, false),
        (&pool, &compose_pool("mailer", "a"), true),
        (&pool, &compose_pool("worker", "b"), true),
        (&only_labels, &only_labels, true),
    ] {
        let host = Host::new();
        let setup = stop(host.run_text("one/deploy", first, MQ).await);
        let other = stop(host.run_text("two/deploy", second, MQ).await);
        assert_eq!(setup == other, is_same, "{first} and {second}");
    }
}

#[tokio::test]
async fn the_pools_of_another_file_count_as_removed_only_if_that_file_is_gone() {
    for is_gone in [false, true] {
        let host = Host::new();
        stop(host.run_text("one/deploy", &compose_pool("worker", "a"), MQ).await);
        host.ran_0_1("deploy", "one/deploy");
        if is_gone {
            fs::remove_dir_all(host.path("one")).unwrap();
        }

        let setup = host.run_text("two/deploy", &compose_pool("worker", "a"), MQ).await;

        let state = fs::read_to_string(setup.folder.join("state.json")).unwrap();
        assert_eq!(state.contains("two/deploy"), is_gone);
        assert_eq!(setup.warnings.concat().contains("pool `work` of"), !is_gone);
    }
}

#[tokio::test]
async fn a_file_that_cannot_be_seen_is_not_gone() {
    let mut host = Host::new();
    let prod = host.run_file("prod/deploy", "a", MQ).await;
    host.on_engine.push(prod.owner.clone());
    fs::remove_dir_all(host.path("prod")).unwrap();
    host.state = "other-state";
    assert_distinct(&prod, &host.run_file("staging/deploy", "b", MQ).await);

    // A loop of links fails like a folder that may not be read, and does so for root too.
    symlink(host.path("prod"), host.path("prod")).unwrap();
    host.state = "state";
    assert_distinct(&prod, &host.run_file("staging/deploy", "b", MQ).await);
}

#[tokio::test]
async fn pools_on_different_named_brokers_are_different_setups() {
    let host = Host::new();
    let text = |url: &str| {
        format!(
            "brokers.jobs.url = '{url}'
            pools.work = {{ broker = 'jobs', sla = '5s', docker.image = 'app' }}"
        )
    };
    let prod = stop(host.run_text("prod", &text("amqp://jobs"), MQ).await);
    for (folder, url) in [("staging", "amqp://jobs/staging"), ("test", "amqp://jobs2")] {
        assert_ne!(stop(host.run_text(folder, &text(url), MQ).await), prod);
    }
    assert_eq!(stop(host.run_text("moved", &text("amqp://jobs"), MQ).await), prod);
}

#[tokio::test]
async fn a_former_project_of_0_1_is_not_taken_up_again_after_a_change_of_address() {
    let host = Host::new();
    host.ran_0_1("1", "current");
    host.ran_0_1("2", "current");
    host.link_current_to("releases/3");
    let first = stop(host.run_file("current", "a", MQ).await);

    assert_eq!(stop(host.run_file("current", "a", "--broker amqp://mq2").await), first);
}

#[tokio::test]
async fn the_state_of_an_earlier_release_is_taken_on_evidence_or_else_named() {
    let pool = "pools.work = { queue = 'a', sla = '5s', docker.image = 'app' }";
    for (broker, has_workers_of_0_1, is_taken) in [
        ("broker.url = 'amqp://mq'", false, true),
        ("", true, true),
        ("", false, false),
        ("broker.url = 'amqp://mq/staging'", true, false),
    ] {
        let host = Host { has_workers_of_0_1, ..Host::new() };
        host.ran_0_1("deploy", "releases/1/deploy");
        host.write("releases/1/deploy", &format!("{broker}\n{pool}"));

        let setup = host.run_file("releases/2/deploy", "a", MQ).await;

        let folder = host.path("state/projects/deploy");
        assert_eq!(setup.folder == folder, is_taken, "{broker}");
        assert_eq!(setup.owner.presumes_unlabelled("work"), is_taken);
        assert_eq!(setup.warnings.concat().contains(folder.to_str().unwrap()), !is_taken);
    }
}

#[tokio::test]
async fn a_given_name_finds_its_workers_by_their_image_with_no_state_and_a_new_address() {
    for (image, is_same) in [("app:prod", true), ("app:staging", false)] {
        let mut host = Host::new();
        let flags = |rest: &str| format!("--project shop --queue a {rest}");
        let first = host.run_flags(&flags(&format!("{MQ} --image app:prod"))).await.owner;
        host.on_engine.push(first.clone());
        host.state = "other-state";

        let second = host.run_flags(&flags(&format!("--broker amqp://mq2 --image {image}"))).await;

        assert_eq!(second.owner.identity.id == first.identity.id, is_same);
    }
}

#[tokio::test]
async fn a_dry_run_never_asks_for_the_leader_lock() {
    let host = Host::new();
    let _running = host.run_file("deploy", "a", MQ).await;

    host.run_file("deploy", "a", "--broker amqp://mq2 --dry-run").await;
    assert_eq!(host.lock_attempts.get(), 0);
    host.run_file("deploy", "a", "--broker amqp://mq2").await;
    assert_eq!(host.lock_attempts.get(), 1);
}

#[tokio::test]
async fn one_image_with_another_command_is_another_setup() {
    let host = Host::new();
    let first = stop(host.run_flags(&format!("{MQ} --image app --queue a -- mail")).await);

    assert_ne!(stop(host.run_flags(&format!("{MQ} --image app --queue b -- bill")).await), first);
    assert_eq!(stop(host.run_flags(&format!("{MQ} --image app --queue c -- mail")).await), first);
}
