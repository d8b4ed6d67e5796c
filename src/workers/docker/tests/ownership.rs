//! Which of the containers with a pool's name a setup takes for its own.

use std::{future::ready, path::Path};

use serde_json::{Value, json};

use crate::{
    config::{File, Flags, Settings, Target},
    model::Consumer,
    workers::{
        Fingerprint, Identity, Owner,
        docker::{
            inventory::Inventory,
            names::{self, ContainerSelector},
            ownership::Ownership,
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

fn inventory(containers: &[Value]) -> Inventory {
    Inventory::new(&serde_json::from_value::<Vec<_>>(json!(containers)).unwrap())
}

/// The ids of the workers that production adopts, if its queues have these consumers.
async fn adopted(owner: Owner, workers: &[Value], consumers: Option<&[u8]>) -> Vec<String> {
    let consumer = |number: &u8| Consumer {
        address: [10, 0, 0, *number].into(),
        unacked: None,
        counters: None,
    };
    let consumers = consumers.map(|numbers| numbers.iter().map(consumer).collect());
    let ownership = Ownership::new(owner);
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
    with_state.heritage.pools_of_0_1.insert("orders".into());

    assert_eq!(adopted(with_state.clone(), &workers, None).await, ["1"]);
    assert_eq!(adopted(with_state.clone(), &workers, Some(&[NAT_GATEWAY])).await, ["1"]);
    assert_eq!(adopted(with_state, &workers, Some(&[])).await, [""; 0]);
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
        let service = inventory.select(&ContainerSelector::service("deploy", "worker"));
        Ownership::new(owner(&settings, true)).is_foreign_service(&inventory, service)
    };

    assert!(is_foreign(settings("/staging/deploy", "amqp://mq/staging")));
    assert!(!is_foreign(settings("/moved/deploy", "amqp://mq")));
    assert!(!is_foreign(settings("/prod/deploy", "amqp://mq/new")));
}
