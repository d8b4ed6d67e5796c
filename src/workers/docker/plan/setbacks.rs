//! The memory of workers that failed to start or to stop.

use std::{mem::discriminant, time::Duration};

use tokio::time::Instant;

use super::member::{Member, Phase, Stopper};
use crate::model::WorkerWarning;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_mins(1);
/// A worker that does one short job and exits 0 may never be seen at work. This many in a row are
/// a command that does nothing.
const VAIN_EXITS: u32 = 5;
/// Of a worker that ended while nobody watched, only its lifetime tells whether it had started.
const UNWATCHED_START: Duration = Duration::from_secs(10);

pub struct Setbacks {
    failure: Option<Failure>,
    vain_exits: u32,
    /// How long a worker may take to get to work.
    pub patience: Duration,
    /// How the workers of a version take their stop signal: one warning of a kind for each.
    lessons: Vec<(String, WorkerWarning)>,
}

struct Failure {
    warning: WorkerWarning,
    /// The id of the container that is kept for its logs.
    kept: Option<String>,
    pause: Duration,
    retry_at: Instant,
}

impl Setbacks {
    pub fn new(patience: Duration) -> Self {
        Self { failure: None, vain_exits: 0, patience, lessons: Vec::new() }
    }

    /// A new version gets a new chance at once.
    pub fn start_afresh(&mut self, patience: Duration) {
        (self.failure, self.vain_exits, self.patience) = (None, 0, patience);
    }

    pub fn got_to_work(&mut self, member: &Member) {
        self.vain_exits = 0;
        // That one worker never worked while an older one does is no sign of a cure.
        self.failure.take_if(|failure| match failure.warning {
            WorkerWarning::NeverWorked { .. } => member.proven && member.since >= failure.retry_at,
            _ => member.proven,
        });
    }

    /// `watched` tells that the member was known before it ended.
    pub fn learn_from_exit(&mut self, now: Instant, member: &Member, watched: bool) {
        let (Phase::Exited(exit) | Phase::Restarting(exit)) = member.phase else { return };
        let (worker, code) = (member.name.clone(), exit.code);
        let start = if watched { self.patience } else { UNWATCHED_START };
        match member.stopper {
            Some(Stopper::Us) if exit.by_stop_signal() && member.worked() => {
                self.learn(member, WorkerWarning::DiesOnSignal { worker, code });
            }
            Some(Stopper::Us) if code == 0 => {
                self.lessons.retain(|(version, lesson)| match lesson {
                    WorkerWarning::IgnoresSignal { .. } => {
                        !member.deaf || *version != member.version
                    }
                    lesson => !matches!(lesson, WorkerWarning::Killed { .. }),
                })
            }
            Some(_) => {}
            None if member.outdated || member.proven || exit.lived >= start => {}
            None if code == 0 && member.worked() => (self.failure, self.vain_exits) = (None, 0),
            None if code == 0 && self.vain_exits + 1 < VAIN_EXITS => self.vain_exits += 1,
            None => {
                let out_of_memory = exit.out_of_memory;
                self.fail(
                    now,
                    Some(member),
                    WorkerWarning::Crashed { worker, code, out_of_memory },
                );
            }
        }
    }

    pub fn refused(&mut self, now: Instant, cause: String) {
        self.fail(now, None, WorkerWarning::CannotStart(cause));
    }

    pub fn never_worked(&mut self, now: Instant, member: &Member) {
        let warning =
            WorkerWarning::NeverWorked { worker: member.name.clone(), within: self.patience };
        self.fail(now, Some(member), warning);
        self.patience = self.patience.saturating_mul(2);
    }

    fn fail(&mut self, now: Instant, member: Option<&Member>, warning: WorkerWarning) {
        let pause = match &self.failure {
            // Workers that were started together fail together, and count once.
            Some(last) if now < last.retry_at => return,
            Some(last) => (last.pause * 2).min(LONGEST_PAUSE),
            None => FIRST_PAUSE,
        };
        let kept = member.map(|member| member.id.clone());
        self.failure = Some(Failure { warning, kept, pause, retry_at: now + pause });
    }

    pub fn end_pause(&mut self, now: Instant) {
        if let Some(failure) = &mut self.failure {
            (failure.pause, failure.retry_at) = (FIRST_PAUSE, now);
        }
    }

    pub fn failing(&self) -> bool {
        self.failure.is_some()
    }

    pub fn pausing(&self, now: Instant) -> bool {
        self.failure.as_ref().is_some_and(|failure| now < failure.retry_at)
    }

    pub fn engine_refuses(&self) -> bool {
        self.failure.as_ref().is_some_and(|failure| failure.kept.is_none())
    }

    pub fn keeps(&self, member: &Member) -> bool {
        self.failure.as_ref().is_some_and(|failure| failure.kept.as_ref() == Some(&member.id))
    }

    pub fn learn(&mut self, member: &Member, lesson: WorkerWarning) {
        if !self.lessons_of(member).any(|known| discriminant(known) == discriminant(&lesson)) {
            self.lessons.push((member.version.clone(), lesson));
        }
    }

    pub fn keep_lessons(&mut self, in_use: impl Fn(&str) -> bool) {
        self.lessons.retain(|(version, _)| in_use(version));
    }

    pub fn dies_on_signal(&self, member: &Member) -> bool {
        self.lessons_of(member).any(|lesson| matches!(lesson, WorkerWarning::DiesOnSignal { .. }))
    }

    fn lessons_of(&self, member: &Member) -> impl Iterator<Item = &WorkerWarning> {
        let own = self.lessons.iter().filter(|(version, _)| *version == member.version);
        own.map(|(_, lesson)| lesson)
    }

    pub fn warnings(&self, members: &[Member]) -> Vec<WorkerWarning> {
        let mut failure = self.failure.as_ref().map(|failure| failure.warning.clone());
        // Stopping it has renamed it, and `docker logs` needs the name that it has now.
        if let Some(WorkerWarning::NeverWorked { worker, .. }) = &mut failure
            && let Some(kept) = members.iter().find(|member| self.keeps(member))
        {
            worker.clone_from(&kept.name);
        }
        failure.into_iter().chain(self.lessons.iter().map(|(_, lesson)| lesson.clone())).collect()
    }
}
