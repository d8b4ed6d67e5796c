//! The names of queuepace's own queues and exchanges, and of the extra queues of Dramatiq (a
//! Python task queue).

use crate::model::sha256_hex;

/// The prefix of every queue and exchange that queuepace declares for itself.
pub const OWN_PREFIX: &str = "queuepace.";
/// Dramatiq keeps the delayed messages of queue `q` in `q.DQ`, until a worker moves them to `q`.
pub const DELAY_QUEUE_SUFFIX: &str = ".DQ";
/// Dramatiq sends the dead messages of queue `q` to `q.XQ`.
pub const DEAD_LETTER_QUEUE_SUFFIX: &str = ".XQ";

/// A longer project name is hashed, because the name of a queue is limited to 255 bytes.
const MAX_PROJECT_BYTES: usize = 200;

/// The name of a queue or exchange that all instances of a project share.
pub fn project_scoped_name(purpose: &str, project: &str) -> String {
    if project.len() <= MAX_PROJECT_BYTES {
        format!("{OWN_PREFIX}{purpose}.{project}")
    } else {
        format!("{OWN_PREFIX}{purpose}.{}", sha256_hex(project))
    }
}

/// A name for a queue that only this instance uses.
pub fn unique_queue_name(purpose: &str) -> String {
    format!("{OWN_PREFIX}{purpose}.{:016x}", rand::random::<u64>())
}

pub fn delay_queue_name(queue: &str) -> String {
    format!("{queue}{DELAY_QUEUE_SUFFIX}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_project_of_any_length_has_a_lock_of_its_own() {
        let names = ["a", "b"].map(|end| project_scoped_name("lock", &("é".repeat(200) + end)));
        assert!(names[0] != names[1] && names[0].len() <= 255);
    }
}
