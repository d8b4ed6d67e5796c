//! Finds the setup that an instance's settings belong to, or begins a new one.

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use itertools::Itertools;
use percent_encoding::percent_decode_str;

use super::{
    Setup,
    kinship::{Kinship, kinship},
    records::{self, SetupFolder, SetupRecord},
};
use crate::{
    api::StateDir,
    config::Settings,
    model::sha256_hex,
    workers::{Fingerprint, FoundOwner, Heritage, Identity, Owner},
};

/// The length of the digest that tells apart two projects of one name on one vhost.
const NAME_SUFFIX_DIGITS: usize = 6;

/// What the engine and the broker show. Both are asked only if the state folder is not enough.
pub trait Surroundings {
    async fn owners_on_engine(&self) -> Vec<FoundOwner>;

    /// Whether an instance holds the project's leader lock on this instance's broker.
    async fn has_leader(&self, project: &str) -> bool;
}

pub struct Lookup<'a, S> {
    pub settings: &'a Settings,
    pub state: &'a StateDir,
    pub fingerprint: Fingerprint,
    pub surroundings: &'a S,
}

/// A setup as it was last recorded, or as it begins.
struct Found {
    record: SetupRecord,
    folder: PathBuf,
}

impl<S: Surroundings> Lookup<'_, S> {
    /// Finds the setup, records its present settings, and marks it as running.
    pub async fn claim(&self) -> Setup {
        // Two setups that start at once must not take the same folder.
        let _claiming = records::lock(&records::projects_folder(self.state), File::try_lock).await;
        let folders = SetupFolder::list(&records::projects_folder(self.state));
        let Found { record: previous, folder } = self.search(&folders, Kinship::Requeued).await;
        let was_running = records::is_locked(&folder);
        let record = self.updated(&previous, was_running);
        // The scaling needs no state folder, and the daemon warns if it cannot write to it.
        records::save(&folder, &record).ok();
        let old = &previous.identity.fingerprint;
        if let (Some(from), Some(to)) = (old.files.first(), self.fingerprint.files.first())
            && from != to
            && !was_running
            && (old.name_is_derived || old.file_is_gone() || old.has_same_file(&self.fingerprint))
        {
            records::follow_moved_file(&folder, from, to).ok();
        }
        let running = records::lock(&folder, File::try_lock_shared).await;
        Setup { owner: self.owner(record, &folder, &folders), folder, _running: running }
    }

    /// Finds the setup that [`claim`](Self::claim) would, with a separate folder for a dry run.
    pub async fn rehearse(&self) -> Setup {
        let (owner, real_folder) = self.find_up_to(Kinship::Requeued).await;
        let folder = self.state.of_project(owner.project(), true);
        let folder = folder.with_file_name(real_folder.file_name().unwrap_or_default());
        Setup { owner, folder, _running: None }
    }

    /// Flags for queues that no setup has are taken for a change only when they are run.
    pub async fn find(&self) -> Owner {
        self.find_up_to(Kinship::Overlapping).await.0
    }

    async fn find_up_to(&self, weakest: Kinship) -> (Owner, PathBuf) {
        let folders = SetupFolder::list(&records::projects_folder(self.state));
        let Found { record, folder } = self.search(&folders, weakest).await;
        let record = self.updated(&record, records::is_locked(&folder));
        (self.owner(record, &folder, &folders), folder)
    }

    async fn search(&self, folders: &[SetupFolder], weakest: Kinship) -> Found {
        let recorded = folders.iter().filter_map(|folder| {
            let record = folder.record.as_ref()?;
            Some((kinship(&self.fingerprint, &record.identity)?, record, &folder.path))
        });
        let recorded = recorded.filter(|(kinship, ..)| *kinship <= weakest);
        // A running setup comes first, because it can be asked for at the broker.
        let rank = |kinship, folder| (kinship, !records::is_locked(folder));
        let recorded =
            recorded.sorted_by_key(|(kinship, _, path)| rank(*kinship, *path)).collect_vec();
        // A setup that 0.1 ran under this name is no change of some other setup.
        if recorded.first().is_none_or(|(kinship, ..)| *kinship > Kinship::SameProject)
            && let Some(found) = self.left_by_0_1(folders)
        {
            return found;
        }
        for (kinship, record, folder) in recorded {
            let is_same = match kinship {
                Kinship::Unchanged | Kinship::SameProject | Kinship::Moved => true,
                _ if !records::is_locked(folder) => true,
                // A standby may reach the leader's broker at another address.
                Kinship::Readdressed => {
                    self.surroundings.has_leader(&record.identity.project).await
                }
                Kinship::Overlapping | Kinship::Requeued => false,
            };
            if is_same {
                return Found { record: record.clone(), folder: folder.clone() };
            }
        }

        let mut others =
            folders.iter().filter_map(|it| Some(it.record.clone()?.identity)).collect_vec();
        let mut on_engine = self.surroundings.owners_on_engine().await;
        on_engine.retain(|found| others.iter().all(|other| other.id != found.identity.id));
        let identity = match self.owner_of_workers(&on_engine).await {
            Some(identity) => identity,
            None => {
                others.extend(on_engine.into_iter().map(|found| found.identity));
                self.new_identity(&others)
            }
        };
        let mut folder = self.state.of_project(&identity.project, false);
        if folders.iter().any(|taken| taken.path == folder) {
            // The name of a project's folder never has a dot.
            folder.set_extension(&identity.id);
        }
        Found {
            record: SetupRecord { identity, heritage: Heritage::default(), flag_pool: None },
            folder,
        }
    }

    /// The folder in which 0.1 kept this setup's state: that of its name, or else the last one that
    /// was used with its settings file.
    fn left_by_0_1(&self, folders: &[SetupFolder]) -> Option<Found> {
        let Fingerprint { name, name_is_derived, .. } = &self.fingerprint;
        let named = self.state.of_project(name, false);
        let mut heritage = Heritage::default();
        let mut own = Vec::new();
        for folder in folders.iter().filter(|folder| folder.record.is_none()) {
            let mut pools = folder.files_of_pools();
            let is_of_other_file = pools.values().any(|file| Path::new(file).exists());
            pools.retain(|_, file| self.fingerprint.has_file(file));
            let is_own = match (folder.path == named, *name_is_derived) {
                (true, true) => !pools.is_empty() || !is_of_other_file,
                (true, false) => true,
                (false, true) => !pools.is_empty() && self.is_former_name(&folder.path),
                (false, false) => false,
            };
            if is_own {
                heritage.pools_of_0_1.extend(pools.into_keys());
                own.push(&folder.path);
            }
        }
        let folder = *own.iter().find(|folder| ***folder == named).or(own.first())?;
        let project = if *folder == named { name.clone() } else { project_of(folder) };
        heritage.former_projects =
            own.iter().filter(|it| **it != folder).map(|it| project_of(it)).collect();
        let identity = Identity::new(&project, self.fingerprint.clone());
        Some(Found {
            record: SetupRecord { identity, heritage, flag_pool: None },
            folder: folder.clone(),
        })
    }

    /// One path has had several derived names only if it leads through a link. Otherwise the other
    /// name was given explicitly, and is another setup's.
    fn is_former_name(&self, folder: &Path) -> bool {
        let mut folders_of_file = self.fingerprint.folders().filter_map(Path::file_name);
        folder.extension().is_none() && !folders_of_file.all_equal()
    }

    /// The setup that has workers on the engine, and keeps its state elsewhere or has lost it.
    async fn owner_of_workers(&self, found: &[FoundOwner]) -> Option<Identity> {
        let related =
            found.iter().filter_map(|it| Some((kinship(&self.fingerprint, &it.identity)?, it)));
        for (kinship, found) in related.sorted_by_key(|(kinship, _)| *kinship) {
            let is_same = match kinship {
                Kinship::Unchanged | Kinship::SameProject | Kinship::Moved => true,
                // Different files may have the same path, each in a container of its own.
                Kinship::Readdressed => found.has_same_workers,
                Kinship::Overlapping => {
                    !self.surroundings.has_leader(&found.identity.project).await
                }
                Kinship::Requeued => false,
            };
            if is_same {
                return Some(found.identity.clone());
            }
        }
        None
    }

    fn new_identity(&self, others: &[Identity]) -> Identity {
        let plain = Identity::new(&self.fingerprint.name, self.fingerprint.clone());
        let namesakes = others.iter().filter(|other| other.project == plain.project).collect_vec();
        // On one vhost, two setups of one name would also share the leader lock.
        if namesakes.iter().any(|other| other.fingerprint.has_same_broker(&self.fingerprint)) {
            let source = self.fingerprint.files.first().unwrap_or(&plain.id);
            let project =
                format!("{}-{}", plain.project, &sha256_hex(source)[..NAME_SUFFIX_DIGITS]);
            return Identity::new(&project, self.fingerprint.clone());
        }
        // A setup that has moved to another broker keeps the id that it began with.
        if namesakes.iter().any(|other| other.id == plain.id) {
            return Identity { id: format!("{:016x}", rand::random::<u64>()), ..plain };
        }
        plain
    }

    /// The record with the present settings.
    fn updated(&self, previous: &SetupRecord, is_running: bool) -> SetupRecord {
        let mut record = previous.clone();
        record.identity.fingerprint = self.fingerprint.clone();
        let flag_pool = self.settings.pools.first().filter(|_| self.fingerprint.is_by_flags());
        record.flag_pool = flag_pool.map(|pool| pool.name.clone());
        let former_pools = &mut record.heritage.former_pools;
        if !is_running {
            former_pools.extend(previous.flag_pool.clone());
        }
        // Only the one pool of flags is known to be the successor of another.
        former_pools.retain(|former| record.flag_pool.as_ref().is_some_and(|pool| pool != former));
        record
    }

    fn owner(&self, record: SetupRecord, folder: &Path, folders: &[SetupFolder]) -> Owner {
        let others = folders.iter().filter(|other| other.path != folder);
        let others = others.filter_map(|other| other.record.as_ref());
        Owner {
            came_second: folder != self.state.of_project(&record.identity.project, false),
            other_folders: others
                .flat_map(|it| it.identity.fingerprint.folders())
                .map(PathBuf::from)
                .collect(),
            identity: record.identity,
            heritage: record.heritage,
        }
    }
}

fn project_of(folder: &Path) -> String {
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    percent_decode_str(&name).decode_utf8_lossy().into()
}
