//! The events and warnings about this instance's role among the instances of its project.

use super::ElectionStatus;
use crate::model::Role;

impl ElectionStatus {
    pub(super) fn is_standby(&self) -> bool {
        self.role == Some(Role::Standby)
    }

    /// The text of the event for a change from `previous` to this status, if it deserves one.
    pub(super) fn describe_change(&self, previous: &Self) -> Option<String> {
        if self.is_standby() && !previous.is_standby() {
            return Some(Role::Standby.to_string());
        }
        if self.role != Some(Role::Leader) || !previous.is_standby() {
            return None;
        }
        Some(if previous.leader_silent {
            "this instance takes over, and may lack the last leader's pauses and overrides".into()
        } else {
            "this instance takes over".into()
        })
    }

    /// Why an override that is set here may not reach the leader.
    pub fn silent_leader_warning(&self) -> Option<String> {
        self.leader_silent.then(|| {
            "the leader does not answer, so pauses and overrides do not pass between it and this \
             standby: unless the broker has an alarm or is lost, give both the same user, with all \
             three permissions on ^queuepace\\."
                .into()
        })
    }

    pub(super) fn problems(&self, project: &str) -> Vec<String> {
        let mut problems = Vec::new();
        if let Some(role @ (Role::Alone | Role::CutOff)) = self.role {
            problems.push(role.to_string());
        }
        if let Some(pool) = &self.pool_unknown_to_leader
            && self.is_standby()
        {
            problems.push(format!(
                "nobody scales pool `{pool}`, as the leader of project `{project}` lacks it: give \
                 both instances the same settings or, if they are unrelated, one another `project`"
            ));
        }
        problems.extend(self.silent_leader_warning());
        problems
    }
}
