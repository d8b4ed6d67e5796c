//! The labels and names that identify queuepace's containers.
//!
//! Running containers carry them across an upgrade, so their format must not change.

use std::collections::HashMap;

use itertools::Itertools;
use sha2::{Digest, Sha256};

pub const PROJECT: &str = "queuepace.project";
pub const POOL: &str = "queuepace.pool";
pub const NUMBER: &str = "queuepace.internal.number";
pub const VERSION: &str = "queuepace.internal.version";
pub const WEIGHT: &str = "queuepace.internal.weight";
/// The identity of the setup that created the container, as JSON.
pub const OWNER: &str = "queuepace.internal.owner";
/// The pool's `drain_timeout` when the container was created, in seconds.
pub const DRAIN_TIMEOUT: &str = "queuepace.internal.drain-timeout";
/// On a detached copy: the engine's time when the deploy was prepared.
pub const DETACHED_AT: &str = "queuepace.internal.detached-at";
/// The paths of the files that were written into the container before its start, as JSON.
pub const GIVEN_FILES: &str = "queuepace.internal.files";

pub const COMPOSE_PROJECT: &str = "com.docker.compose.project";
pub const COMPOSE_SERVICE: &str = "com.docker.compose.service";
pub const COMPOSE_NUMBER: &str = "com.docker.compose.container-number";
pub const COMPOSE_HASH: &str = "com.docker.compose.config-hash";
pub const COMPOSE_FILES: &str = "com.docker.compose.project.config_files";
pub const COMPOSE_FOLDER: &str = "com.docker.compose.project.working_dir";
pub const COMPOSE_ONE_OFF: &str = "com.docker.compose.oneoff";

/// A container's name is also a DNS label, which has at most 63 bytes. This limit on the readable
/// part leaves room for the digest, the number and a stop mark.
const MAX_READABLE_CHARS: usize = 30;
const DIGEST_BYTES: usize = 8;
const POOL_DIGEST_DIGITS: usize = 8;
const RUN_DIGEST_DIGITS: usize = 6;
const FULL_ID_DIGITS: usize = 64;
const SHORT_ID_DIGITS: usize = 12;

/// A suffix on the name of a container that queuepace stops. Labels cannot be changed, but a
/// running container can be renamed. The mark is followed by a digest of the run's start time.
#[derive(Clone, Copy, PartialEq)]
pub enum StopMark {
    /// The stop signal may not have been sent yet.
    Pending,
    /// The container has received its stop signal, or needs none.
    Confirmed,
}

impl StopMark {
    const ALL: [Self; 2] = [Self::Pending, Self::Confirmed];

    fn text(self) -> &'static str {
        match self {
            Self::Pending => "-stop.",
            Self::Confirmed => "-drain.",
        }
    }
}

struct MarkedName<'a> {
    base: &'a str,
    mark: StopMark,
    run_digest: &'a str,
}

impl<'a> MarkedName<'a> {
    fn parse(name: &'a str) -> Option<Self> {
        StopMark::ALL.into_iter().find_map(|mark| {
            let (base, run_digest) = name.rsplit_once(mark.text())?;
            is_hex(run_digest, RUN_DIGEST_DIGITS).then_some(Self { base, mark, run_digest })
        })
    }
}

/// Selects containers by their labels.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ContainerSelector {
    /// The containers that queuepace created for a pool.
    Pool { project: String, pool: String },
    /// The containers of a Compose service, including queuepace's copies.
    Service { project: String, service: String },
}

impl ContainerSelector {
    pub fn pool(project: &str, pool: &str) -> Self {
        Self::Pool { project: project.into(), pool: pool.into() }
    }

    pub fn service(project: &str, service: &str) -> Self {
        Self::Service { project: project.into(), service: service.into() }
    }

    /// The selectors that match a container with these labels.
    pub fn matching(labels: &HashMap<String, String>) -> Vec<Self> {
        let mut selectors = Vec::new();
        if let Some(project) = labels.get(PROJECT)
            && let Some(pool) = labels.get(POOL)
        {
            selectors.push(Self::pool(project, pool));
        }
        // The one-off containers of `docker compose run` are not part of the service. Detached
        // copies are, although Compose takes them for one-off containers.
        if let Some(project) = labels.get(COMPOSE_PROJECT)
            && let Some(service) = labels.get(COMPOSE_SERVICE)
            && (labels.get(COMPOSE_ONE_OFF).is_some_and(|one_off| one_off == "False")
                || labels.contains_key(DETACHED_AT))
        {
            selectors.push(Self::service(project, service));
        }
        selectors
    }

    pub fn project(&self) -> &str {
        match self {
            Self::Pool { project, .. } | Self::Service { project, .. } => project,
        }
    }

    pub fn is_service(&self) -> bool {
        matches!(self, Self::Service { .. })
    }
}

/// The name of a pool's worker. The digest separates pools whose names differ only in characters
/// that a container's name cannot have, and setups of one name, which give a `scope`.
pub fn worker_name(project: &str, pool: &str, scope: Option<&str>, number: u32) -> String {
    let words = [project, pool].into_iter().flat_map(|name| {
        name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty())
    });
    let mut readable = words.map(|word| format!("{word}-")).join("");
    readable.truncate(MAX_READABLE_CHARS);
    let pool_digest = &digest([project, pool].into_iter().chain(scope))[..POOL_DIGEST_DIGITS];
    format!("{readable}{pool_digest}-{number}")
}

/// The name of the first detached copy of a deploy. No numbered worker has such a name.
pub fn detached_name(project: &str, pool: &str, detached_at: &str) -> String {
    format!("{}{}", worker_name(project, pool, None, 0), run_digest(detached_at))
}

/// `name` with a mark for the run that began at `started_at`. A container that is started again
/// keeps its name, but the mark does not match the new run.
pub fn marked(name: &str, mark: StopMark, started_at: &str) -> String {
    format!("{}{}{}", without_stop_mark(name), mark.text(), run_digest(started_at))
}

/// If `name` has the pending mark, the name with the confirmed mark in its place.
pub fn confirmed(name: &str) -> Option<String> {
    let name = MarkedName::parse(name).filter(|name| name.mark == StopMark::Pending)?;
    Some(format!("{}{}{}", name.base, StopMark::Confirmed.text(), name.run_digest))
}

pub fn without_stop_mark(name: &str) -> &str {
    MarkedName::parse(name).map_or(name, |marked| marked.base)
}

/// The mark on a name, whichever run it was made for.
pub fn stop_mark(name: &str) -> Option<StopMark> {
    MarkedName::parse(name).map(|name| name.mark)
}

/// The mark on a name, if it was made for the run that began at `started_at`.
pub fn stop_mark_of_run(name: &str, started_at: &str) -> Option<StopMark> {
    let name = MarkedName::parse(name)?;
    (name.run_digest == run_digest(started_at)).then_some(name.mark)
}

fn run_digest(started_at: &str) -> String {
    digest([started_at])[..RUN_DIGEST_DIGITS].into()
}

/// In a redeploy, Compose creates the new container under a name that begins with the short id of
/// the old one.
pub fn is_temporary_compose_name(name: &str) -> bool {
    name.split_once('_').is_some_and(|(prefix, _)| is_short_id(prefix))
}

/// Whether `text` has the form of a container's id, or of an anonymous volume's name.
pub fn is_full_id(text: &str) -> bool {
    is_hex(text, FULL_ID_DIGITS)
}

pub fn is_short_id(text: &str) -> bool {
    is_hex(text, SHORT_ID_DIGITS)
}

fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// The first 16 hex digits of the SHA-256 of `parts`, each of which is prefixed with its length.
pub fn digest<'a>(parts: impl IntoIterator<Item = &'a str>) -> String {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update((part.len() as u64).to_le_bytes());
        hash.update(part);
    }
    hash.finalize()[..DIGEST_BYTES].iter().map(|byte| format!("{byte:02x}")).join("")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_text_makes_a_valid_name_of_its_own() {
        let long = "x".repeat(300);
        let pools =
            [("a-b", "c"), ("a", "b-c"), ("a", "b c"), ("é", "/"), ("è", "/"), ("a", &long)];
        let names = pools.map(|(project, pool)| {
            marked(&worker_name(project, pool, None, 100_000), StopMark::Confirmed, "now")
        });
        assert!(names.iter().all_unique());
        for name in names {
            assert!(name.len() <= 63 && name.starts_with(|c: char| c.is_ascii_alphanumeric()));
            assert!(name.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c)), "{name}");
        }
    }

    #[test]
    fn a_mark_matches_one_run_and_can_be_removed() {
        let first = marked("shop-drain.er", StopMark::Pending, "08:00");
        let second = confirmed(&first).unwrap();
        assert_eq!(
            (marked(&first, StopMark::Confirmed, "08:00"), confirmed(&second)),
            (second.clone(), None)
        );
        assert_ne!(marked(&second, StopMark::Confirmed, "09:00"), second);
        assert_eq!([without_stop_mark(&first), without_stop_mark(&second)], ["shop-drain.er"; 2]);
    }
}
