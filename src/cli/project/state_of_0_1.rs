//! Finds the state folder that queuepace 0.1 left, which has no record of its setup.

use std::path::Path;

use itertools::Itertools;
use percent_encoding::percent_decode_str;

use super::{
    lookup::{Found, Lookup, Surroundings},
    records::{SetupFolder, SetupRecord, is_gone},
};
use crate::{
    config::{File, Flags},
    workers::{Fingerprint, FormerNames, Identity},
};

impl<S: Surroundings> Lookup<'_, S> {
    /// The folder in which 0.1 kept this setup's state: that of its name, or else the last one that
    /// was used with its settings file.
    pub(super) async fn left_by_0_1(&self, folders: &[SetupFolder]) -> Option<Found> {
        let Fingerprint { name, name_is_derived, .. } = &self.fingerprint;
        let named = self.state.of_project(name, false);
        let mut former_names = FormerNames::default();
        let mut own = Vec::new();
        for folder in unclaimed(folders) {
            let (mut pools, other_pools): (Vec<_>, Vec<_>) = (folder.files_of_pools().into_iter())
                .partition(|(_, file)| self.fingerprint.has_file(file));
            let other_file = other_pools.iter().map(|(_, file)| file).find(|file| !is_gone(file));
            let is_own = match (folder.path == named, *name_is_derived, other_file) {
                (true, true, Some(file)) if pools.is_empty() => {
                    let is_own = self.is_earlier_release(file).await;
                    pools = other_pools;
                    is_own
                }
                (true, ..) => true,
                (false, true, _) => !pools.is_empty() && self.is_former_name(&folder.path),
                (false, false, _) => false,
            };
            if is_own {
                former_names.pools_of_0_1.extend(pools.into_iter().map(|(pool, _)| pool));
                own.push(&folder.path);
            }
        }
        let folder = *own.iter().find(|folder| ***folder == named).or(own.first())?;
        let project = if *folder == named { name.clone() } else { project_of(folder) };
        former_names.projects =
            own.iter().filter(|it| **it != folder).map(|it| project_of(it)).collect();
        let identity = Identity::new(&project, self.fingerprint.clone());
        Some(Found {
            record: SetupRecord { identity, former_names, flag_pool: None },
            folder: folder.clone(),
        })
    }

    /// The warning for a new setup, if 0.1 left state under its name that it has not taken.
    pub(super) fn unclaimed_state_of_0_1(&self, folders: &[SetupFolder]) -> Option<String> {
        let named = self.state.of_project(&self.fingerprint.name, false);
        let folder = unclaimed(folders).find(|folder| folder.path == named)?;
        let file = folder.files_of_pools().into_values().next()?;
        Some(format!(
            "starting with no state and no history, as those that queuepace 0.1 left in {} belong \
             to {file}. If that is an earlier release of these settings, stop queuepace, move \
             state.json and history.db* from there into this setup's folder beside it, and start \
             it again",
            named.display(),
        ))
    }

    /// Whether a file in another folder of the same name holds an earlier release of the settings.
    async fn is_earlier_release(&self, file: &str) -> bool {
        match self.fingerprint_of(file) {
            Some(old) if !old.has_same_vhost_name(&self.fingerprint) => false,
            Some(old)
                if old.has_same_broker(&self.fingerprint)
                    && (old.shares_a_queue(&self.fingerprint)
                        || old.shares_a_service(&self.fingerprint)) =>
            {
                true
            }
            _ => self.surroundings.has_workers_of_0_1(&self.fingerprint.name).await,
        }
    }

    /// `None` unless the file is complete by itself: 0.1 may have had other flags and variables.
    fn fingerprint_of(&self, file: &str) -> Option<Fingerprint> {
        let file = File::read(Path::new(file)).ok()?;
        let settings = Flags::default().load_with(Some(&file), |_| None).ok()?;
        Some(Fingerprint::new(&settings, &self.fingerprint.name, true))
    }

    /// Whether 0.1 may have derived the folder's name from this settings file. It derived several
    /// names from one path only if the path leads through a link. Without a link, the other name
    /// was given as `project`, and is another setup's.
    fn is_former_name(&self, folder: &Path) -> bool {
        let mut folders_of_file = self.fingerprint.folders().filter_map(Path::file_name);
        folder.extension().is_none() && !folders_of_file.all_equal()
    }
}

/// The folders of 0.1 that no setup has taken, either as its own or as that of a former name.
fn unclaimed(folders: &[SetupFolder]) -> impl Iterator<Item = &SetupFolder> {
    let records = folders.iter().filter_map(|folder| folder.record.as_ref());
    let taken = records.flat_map(|record| &record.former_names.projects).collect_vec();
    folders.iter().filter(move |it| it.record.is_none() && !taken.contains(&&project_of(&it.path)))
}

fn project_of(folder: &Path) -> String {
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    percent_decode_str(&name).decode_utf8_lossy().into()
}
