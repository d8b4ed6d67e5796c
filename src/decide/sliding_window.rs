//! The statistics of the latest values of a series.

use crate::model::Summary;

/// A queue made of two stacks, so that adding, dropping and summarizing take amortized constant
/// time. Each value has a position, such as the second or the grain that it belongs to.
#[derive(Default)]
pub(super) struct SlidingWindow {
    /// The older values, with the oldest on top. Each entry summarizes its own value and all later
    /// values in this stack.
    older: Vec<WindowEntry>,
    /// The newer values, with the newest on top. Each entry has only its own value.
    newer: Vec<WindowEntry>,
    newer_summary: Option<Summary>,
}

struct WindowEntry {
    position: u64,
    summary: Summary,
}

impl SlidingWindow {
    pub fn push(&mut self, position: u64, value: f64) {
        let summary = Summary::of(value);
        self.newer.push(WindowEntry { position, summary });
        self.newer_summary = merge(self.newer_summary, Some(summary));
    }

    pub fn drop_before(&mut self, start: u64) {
        loop {
            while self.older.pop_if(|oldest| oldest.position < start).is_some() {}
            if self.newer.first().is_none_or(|oldest| oldest.position >= start) {
                return;
            }
            for mut entry in self.newer.drain(..).rev() {
                if let Some(later) = self.older.last() {
                    entry.summary = entry.summary.merge(later.summary);
                }
                self.older.push(entry);
            }
            self.newer_summary = None;
        }
    }

    /// `None` if the window is empty.
    pub fn summary(&self) -> Option<Summary> {
        merge(self.older.last().map(|oldest| oldest.summary), self.newer_summary)
    }
}

/// Merges two summaries, either of which may be absent.
pub(super) fn merge(earlier: Option<Summary>, later: Option<Summary>) -> Option<Summary> {
    match (earlier, later) {
        (Some(earlier), Some(later)) => Some(earlier.merge(later)),
        _ => earlier.or(later),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_summarises_exactly_the_values_that_are_not_dropped() {
        let mut window = SlidingWindow::default();
        let mut all = Vec::new();
        for at in (0..500u64).filter(|at| at % 97 < 60 && at % 5 != 0) {
            let value = (at * 37 % 101) as f64;
            let start = at.saturating_sub(12);
            window.push(at, value);
            window.drop_before(start);
            all.push((at, Summary::of(value)));
            let kept = all.iter().filter(|(at, _)| *at >= start).map(|(_, value)| *value);
            assert_eq!(window.summary(), kept.reduce(Summary::merge));
            assert!(window.older.len() + window.newer.len() <= 13);
        }
    }
}
