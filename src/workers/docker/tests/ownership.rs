//! Which of the containers with a pool's name a setup takes for its own.

use std::{future::ready, path::Path, time::Duration};

use serde_json::{Value, json};

use super::harness::{AMPLE_MEMORY, ReconcilerHarness};
use crate::{
    config::{File, Flags, Settings, Target},
    model::Consumer,
    workers::{
        Engine, Fingerprint, Identity, Owner,
        docker::{
            inventory::Inventory,
            names::{self, ContainerSelector},
            ownership::Ownership,
            simulated::{SimulatedApi, SimulatedHost},
            version::container_version,
        },
    },
};

const NAT_GATEWAY: u8 = 254;

fn settings(folder: &str, broker: &str) -> Settings {
    let text =
        format!("broker.url = '{broker}'\npools.orders = {{ sla = '5s', docker.image = 'app' }}");
    let file = File::new(&Path::new(folder).join("queuepace.toml"), text);
    Flags::default().load_with(Some(&file), |_| None).unwrap()
}

fn prod() -> Settings {
    settings("/prod/deploy", "amqp://mq")
}

fn owner(settings: &Settings, name_is_derived: bool) -> Owner {
    let fingerprint = Fingerprint::new(settings, "deploy", name_is_derived);
    Owner { identity: Identity::new("deploy", fingerprint), ..Owner::default() }
}

/// The version that production's workers had before their image was built again.
fn prod_version() -> String {
    let Target::Image(image) = &prod().pools[0].target else { unreachable!() };
    container_version(image, "sha256:old")
}

/// A running worker, whose number is also its id and the end of its address.
fn worker(number: u8, version: &str, owner: Option<&Settings>) -> Value {
    let mut labels =
        json!({ names::PROJECT: "deploy", names::POOL: "orders", names::VERSION: version });
    if let Some(settings) = owner {
        labels[names::OWNER] = json!(self::owner(settings, true).identity).to_string().into();
    }
    json!({
        "Id": number.to_string(), "ImageID": "sha256:old", "State": "running", "Labels": labels,
        "NetworkSettings": { "Networks": { "bridge": { "IPAddress": format!("10.0.0.{number}") } } },
    })
}

fn other_container(number: u8) -> Value {
    let mut container = worker(number, "other", None);
    container["Labels"][names::POOL] = "other".into();
    container
}

fn service() -> ContainerSelector {
    ContainerSelector::service("deploy", "worker")
}

fn inventory(containers: &[Value]) -> Inventory {
    Inventory::new(&serde_json::from_value::<Vec<_>>(json!(containers)).unwrap())
}

/// The ids of the workers that production adopts, if its queues have these consumers.
async fn adopted(owner: Owner, workers: &[Value], consumers: Option<&[u8]>) -> Vec<String> {
    adopted_by(&Ownership::new(owner), workers, consumers).await
}

async fn adopted_by(
    ownership: &Ownership,
    workers: &[Value],
    consumers: Option<&[u8]>,
) -> Vec<String> {
    let consumer = |number: &u8| Consumer {
        address: [10, 0, 0, *number].into(),
        unacked: None,
        counters: None,
    };
    let consumers = consumers.map(|numbers| numbers.iter().map(consumer).collect());
    let inventory = inventory(workers);
    ownership.examine(&inventory, &prod().pools[0], Box::pin(ready(consumers))).await;
    let own = ownership.select(&inventory, &ContainerSelector::pool("deploy", "orders"));
    own.into_iter().rev().map(|listed| listed.container.id).collect()
}

#[tokio::test]
async fn workers_of_0_1_are_adopted_on_their_settings_or_their_connection() {
    let workers = [
        worker(1, &prod_version(), None),
        worker(2, "a", None),
        worker(3, "a", None),
        worker(4, "b", None),
    ];
    for name_is_derived in [true, false] {
        assert_eq!(adopted(owner(&prod(), name_is_derived), &workers, None).await, ["1"]);
        assert_eq!(
            adopted(owner(&prod(), name_is_derived), &workers, Some(&[2])).await,
            ["1", "2", "3"]
        );
    }
}

#[tokio::test]
async fn the_state_of_0_1_decides_only_where_the_broker_cannot() {
    let workers = [worker(1, "other settings", None)];
    let mut with_state = owner(&prod(), true);
    with_state.former_names.pools_of_0_1.insert("orders".into());

    assert_eq!(adopted(with_state.clone(), &workers, None).await, ["1"]);
    assert_eq!(adopted(with_state.clone(), &workers, Some(&[NAT_GATEWAY])).await, ["1"]);
    assert_eq!(adopted(with_state.clone(), &workers, Some(&[])).await, ["1"]);
    let with_consumer = [workers[0].clone(), other_container(9)];
    assert_eq!(adopted(with_state, &with_consumer, Some(&[9])).await, [""; 0]);
    assert_eq!(adopted(owner(&prod(), true), &workers, Some(&[NAT_GATEWAY])).await, [""; 0]);
}

#[tokio::test]
async fn another_address_of_the_broker_needs_evidence_and_another_vhost_is_never_adopted() {
    let workers = [
        worker(1, "a", Some(&settings("/standby", "amqp://mq2,mq"))),
        worker(2, "b", Some(&settings("/standby", "amqp://mq3"))),
        worker(3, "c", Some(&settings("/staging/deploy", "amqp://other"))),
        worker(4, &prod_version(), Some(&settings("/prod/deploy", "amqp://mq/staging"))),
    ];
    assert_eq!(adopted(owner(&prod(), false), &workers, Some(&[2, 4])).await, ["1", "2"]);
}

#[test]
fn a_compose_service_from_the_folder_of_another_setup_is_foreign() {
    let mut copy = worker(1, "a", Some(&prod()));
    copy["Labels"][names::COMPOSE_PROJECT] = "deploy".into();
    copy["Labels"][names::COMPOSE_SERVICE] = "worker".into();
    copy["Labels"][names::COMPOSE_ONE_OFF] = "False".into();
    copy["Labels"][names::COMPOSE_FOLDER] = "/prod/deploy".into();
    let inventory = inventory(&[copy]);
    let is_foreign = |settings: Settings| {
        Ownership::new(owner(&settings, true)).is_foreign_service(&inventory, &service())
    };

    assert!(is_foreign(settings("/staging/deploy", "amqp://mq/staging")));
    assert!(!is_foreign(settings("/moved/deploy", "amqp://mq")));
    assert!(!is_foreign(settings("/prod/deploy", "amqp://mq/new")));
}

#[tokio::test]
async fn equal_settings_are_no_evidence_with_another_image_or_a_known_other_owner() {
    let staging = settings("/staging/deploy", "amqp://mq2");
    let with_image = |image: &str| {
        let mut worker = worker(1, &prod_version(), Some(&staging));
        worker["Image"] = image.into();
        [worker]
    };
    let mut prod = owner(&prod(), true);
    assert_eq!(adopted(prod.clone(), &with_image("app:staging"), None).await, [""; 0]);
    for image in ["app", "docker.io/library/app:latest", "sha256:old"] {
        assert_eq!(adopted(prod.clone(), &with_image(image), None).await, ["1"]);
    }
    prod.other_ids.insert(owner(&staging, true).identity.id);
    assert_eq!(adopted(prod, &with_image("app"), None).await, [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_refusal_is_reconsidered_and_own_workers_are_no_sign_of_another_setup() {
    let ownership = Ownership::new(owner(&prod(), false));
    let workers = [worker(1, "old", None), worker(2, "new", Some(&prod())), other_container(9)];
    assert_eq!(adopted_by(&ownership, &workers, Some(&[9])).await, ["2"]);

    tokio::time::advance(Duration::from_secs(10)).await;
    assert_eq!(adopted_by(&ownership, &workers, Some(&[NAT_GATEWAY])).await, ["1", "2"]);
}

#[tokio::test]
async fn workers_of_a_given_name_at_another_address_are_reported() {
    let inventory = inventory(&[worker(1, "a", Some(&settings("/prod/deploy", "amqp://old")))]);
    let ownership = Ownership::new(owner(&prod(), false));

    let unclaimed = ownership.examine(&inventory, &prod().pools[0], Box::pin(ready(None))).await;

    assert_eq!((unclaimed.of_0_1, unclaimed.of_other_address), (0, 1));
}

#[test]
fn former_names_apply_only_to_the_pool_of_flags_and_never_name_a_current_pool() {
    let mut owner = owner(&prod(), true);
    owner.flag_pool = Some("orders".into());
    owner.former_names.flag_pools = ["old".into(), "worker".into()].into();
    let ownership = Ownership::new(owner);
    let inventory = inventory(&[json!({ "Labels": {
        names::COMPOSE_PROJECT: "deploy", names::COMPOSE_SERVICE: "worker",
        names::COMPOSE_ONE_OFF: "False", "queuepace.sla": "5s",
    } })]);
    let pool = |name| ContainerSelector::pool("deploy", name);

    assert_eq!(
        ownership.selectors_of_all_names(&inventory, "orders"),
        [pool("orders"), pool("old")]
    );
    assert_eq!(ownership.selectors_of_all_names(&inventory, "worker"), [pool("worker")]);
}

fn compose_settings(folder: &str, broker: &str) -> Settings {
    let mut settings = settings(folder, broker);
    settings.pools[0].target = Target::Compose { service: "worker".into() };
    settings
}

#[tokio::test(start_paused = true)]
async fn a_service_that_another_setup_scales_is_not_scaled_checked_prepared_or_drained() {
    let prod = compose_settings("/prod/deploy", "amqp://mq");
    let mut in_container = owner(&Settings { file: None, ..prod.clone() }, false);
    in_container.identity.fingerprint.runs_in_project = true;
    let settings = compose_settings("/staging/deploy", "amqp://mq/staging");
    let (staging, pool) = (owner(&settings, true), &settings.pools[0]);
    for prod_owner in [owner(&prod, true), in_container] {
        let host = SimulatedHost::new(AMPLE_MEMORY);
        host.add_image("app", "sha256:1");
        let labels = [
            (names::COMPOSE_PROJECT, "deploy"),
            (names::COMPOSE_SERVICE, "worker"),
            (names::COMPOSE_ONE_OFF, "False"),
            (names::COMPOSE_FOLDER, "/prod/deploy"),
        ];
        host.operator_run("worker-1", "app", labels.map(|(k, v)| (k.into(), v.into())).into());
        let mut first = ReconcilerHarness::for_owner(host.clone(), prod_owner, pool).await;
        first.run(3, 20).await;
        let names = first.container_names();

        let mut second = ReconcilerHarness::for_owner(host.clone(), staging.clone(), pool).await;
        for count in [5, 0] {
            second.run(count, 60).await;
        }
        let engine = SimulatedApi::for_operator(&host).into_engine_of(staging.clone());
        let errors = [
            engine.check(pool).await.unwrap_err(),
            engine.prepare_deploy(pool, drop).await.unwrap_err(),
        ];
        engine.adopt(pool, Box::pin(ready(None))).await.unwrap();
        let drained = engine.down(&settings, &settings.pools, drop).await.remove(0).unwrap();

        assert!(errors.iter().all(|error| error.to_string().contains("belongs to another setup")));
        assert_eq!((drained, names.len(), second.container_names()), (0, 3, names));
        assert!(host.containers().iter().all(|container| container.is_running()));

        first.run(1, 60).await;
        second.run(5, 60).await;
        assert_eq!(second.container_names(), ["worker-1"]);
        assert!(second.has_warning("belongs to another setup"));
    }
}
