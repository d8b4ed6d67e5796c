//! The labels and names by which containers are known again.

use std::collections::HashMap;

use itertools::Itertools;
use sha2::{Digest, Sha256};

use crate::config::{PoolSettings, Target};

pub const PROJECT: &str = "queuepace.project";
pub const POOL: &str = "queuepace.pool";
pub const NUMBER: &str = "queuepace.internal.number";
pub const VERSION: &str = "queuepace.internal.version";
pub const WEIGHT: &str = "queuepace.internal.weight";

pub const COMPOSE_PROJECT: &str = "com.docker.compose.project";
pub const COMPOSE_SERVICE: &str = "com.docker.compose.service";
pub const COMPOSE_NUMBER: &str = "com.docker.compose.container-number";
pub const COMPOSE_HASH: &str = "com.docker.compose.config-hash";
const COMPOSE_ONE_OFF: &str = "com.docker.compose.oneoff";

/// Labels cannot be changed, so a container that we stop carries one of these in its name.
#[derive(Clone, Copy)]
pub enum Mark {
    /// Its stop signal may not have been sent yet.
    Stop,
    /// It has had its signal, or needs none.
    Drain,
}

impl Mark {
    pub const ALL: [Self; 2] = [Self::Stop, Self::Drain];

    fn text(self) -> &'static str {
        match self {
            Self::Stop => "-stop.",
            Self::Drain => "-drain.",
        }
    }

    /// The name before this mark, and the run after it.
    fn split(self, name: &str) -> Option<(&str, &str)> {
        name.rsplit_once(self.text()).filter(|(_, run)| is_hex(run, 6))
    }
}

/// Which containers are a pool's.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Selector {
    Pool { project: String, pool: String },
    Service { project: String, service: String },
}

impl Selector {
    pub fn of(project: &str, pool: &PoolSettings) -> Self {
        let project = project.into();
        match &pool.target {
            Target::Compose { service } => Self::Service { project, service: service.clone() },
            _ => Self::Pool { project, pool: pool.name.clone() },
        }
    }

    /// Those that a container with these labels falls under.
    pub fn matching(labels: &HashMap<String, String>) -> impl Iterator<Item = Self> {
        let pair = |a, b| labels.get(a).cloned().zip(labels.get(b).cloned());
        let pool = pair(PROJECT, POOL).map(|(project, pool)| Self::Pool { project, pool });
        // Those of `compose run` are no part of the service.
        let service = pair(COMPOSE_PROJECT, COMPOSE_SERVICE)
            .filter(|_| labels.get(COMPOSE_ONE_OFF).is_some_and(|one_off| one_off == "False"))
            .map(|(project, service)| Self::Service { project, service });
        pool.into_iter().chain(service)
    }

    pub fn project(&self) -> &str {
        let (Self::Pool { project, .. } | Self::Service { project, .. }) = self;
        project
    }
}

/// The name of a pool's worker. The digest tells apart names that read alike once made plain.
pub fn worker(project: &str, pool: &str, number: u32) -> String {
    let words = [project, pool].into_iter().flat_map(|name| {
        name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty())
    });
    // A name is also a label in DNS, of 63 bytes at most.
    let plain: String = words.map(|word| format!("{word}-")).join("").chars().take(30).collect();
    format!("{plain}{}-{number}", &digest([project, pool])[..8])
}

/// `name` with the mark for the run that began at `started`. A container that is started again
/// keeps its name, but the mark no longer fits it.
pub fn marked(name: &str, mark: Mark, started: &str) -> String {
    format!("{}{}{}", unmarked(name), mark.text(), &digest([started])[..6])
}

/// A name with the first mark, with the second in its place.
pub fn confirmed(name: &str) -> Option<String> {
    Mark::Stop.split(name).map(|(name, run)| format!("{name}{}{run}", Mark::Drain.text()))
}

pub fn unmarked(name: &str) -> &str {
    Mark::ALL.iter().find_map(|mark| mark.split(name)).map_or(name, |(name, _)| name)
}

pub fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// 16 hex digits that stand for these texts.
pub fn digest(parts: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update((part.as_ref().len() as u64).to_le_bytes());
        hash.update(part.as_ref());
    }
    hash.finalize()[..8].iter().map(|byte| format!("{byte:02x}")).join("")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_text_makes_a_valid_name_of_its_own() {
        let long = "x".repeat(300);
        let pools =
            [("a-b", "c"), ("a", "b-c"), ("a", "b c"), ("é", "/"), ("è", "/"), ("a", &long)];
        let names = pools
            .map(|(project, pool)| marked(&worker(project, pool, 100_000), Mark::Drain, "now"));
        assert!(names.iter().all_unique());
        for name in names {
            assert!(name.len() <= 63 && name.starts_with(|c: char| c.is_ascii_alphanumeric()));
            assert!(name.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c)), "{name}");
        }
    }

    #[test]
    fn a_mark_fits_one_run_and_comes_off_again() {
        let first = marked("shop-drain.er", Mark::Stop, "08:00");
        let second = confirmed(&first).unwrap();
        assert_eq!(
            (marked(&first, Mark::Drain, "08:00"), confirmed(&second)),
            (second.clone(), None)
        );
        assert_ne!(marked(&second, Mark::Drain, "09:00"), second);
        assert_eq!([unmarked(&first), unmarked(&second)], ["shop-drain.er"; 2]);
    }
}
