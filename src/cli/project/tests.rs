//! Which settings count as the same setup.

use std::{fs, os::unix::fs::symlink};

use clap::Parser;
use serde_json::json;
use tempfile::TempDir;

use super::*;
use crate::config::Flags;

#[derive(Parser)]
struct CommandLine {
    #[command(flatten)]
    flags: Flags,
}

struct Host {
    root: TempDir,
    state: &'static str,
    /// The setups that have workers on the engine.
    on_engine: Vec<Owner>,
    has_leader: bool,
}

impl Surroundings for Host {
    async fn owners_on_engine(&self) -> Vec<FoundOwner> {
        let identities = self.on_engine.iter().map(|owner| owner.identity.clone());
        identities.map(|identity| FoundOwner { identity, has_same_workers: false }).collect()
    }

    async fn has_leader(&self, _project: &str) -> bool {
        self.has_leader
    }
}

impl Host {
    fn new() -> Self {
        Self {
            root: TempDir::new().unwrap(),
            state: "state",
            on_engine: Vec::new(),
            has_leader: false,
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
        let file = self.path(folder).join("queuepace.toml");
        fs::create_dir_all(self.path(folder)).unwrap();
        let pool =
            format!("pools.work = {{ queue = '{queue}', sla = '5s', docker.image = 'app' }}");
        fs::write(&file, pool).unwrap();
        self.run(&format!("--config {} {flags}", file.display())).await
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
        Lookup { settings, state, fingerprint, surroundings: self }.claim().await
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
    host.ran_0_1("1", "current");
    assert_eq!(stop(host.run_file("releases/3", "b", "--broker amqp://mq2").await), first);
    let state = fs::read_to_string(first.2.join("state.json")).unwrap();
    assert!(state.contains("releases/3"), "removed pools would not be drained: {state}");
    fs::remove_dir_all(host.path("releases")).unwrap();
    assert_eq!(stop(host.run_file("elsewhere", "b", MQ).await), first);

    assert_ne!(stop(host.run_file("unrelated", "c", MQ).await), first);
}

#[tokio::test]
async fn flags_with_other_queues_or_another_address_are_the_same_setup_unless_that_is_running() {
    let host = Host::new();
    let first = stop(host.run_flags(&format!("{MQ} --image app:1 --queue a")).await);
    let more_queues = host.run_flags(&format!("{MQ} --image app:1 --queue b --queue a")).await;
    assert_eq!(Vec::from_iter(&more_queues.owner.heritage.former_pools), ["a"]);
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

    let mut projects = owner.heritage.former_projects.clone();
    projects.insert(owner.project().into());
    assert_eq!(Vec::from_iter(projects), ["1", "2"]);
}
