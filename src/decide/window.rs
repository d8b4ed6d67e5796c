use crate::model::Summary;

/// Summarises the latest values. On average its time does not depend on how many there are.
#[derive(Default)]
pub(super) struct Window {
    /// The oldest last, each summarised together with all that come before it here.
    older: Vec<(u64, Summary)>,
    newer: Vec<(u64, f64)>,
    of_newer: Option<Summary>,
}

impl Window {
    pub fn push(&mut self, at: u64, value: f64) {
        self.newer.push((at, value));
        self.of_newer = join(self.of_newer, Some(Summary::of(value)));
    }

    pub fn forget_before(&mut self, start: u64) {
        loop {
            while self.older.pop_if(|(at, _)| *at < start).is_some() {}
            if self.newer.first().is_none_or(|(at, _)| *at >= start) {
                return;
            }
            for (at, value) in self.newer.drain(..).rev() {
                let (own, later) = (Summary::of(value), self.older.last());
                self.older.push((at, later.map_or(own, |(_, later)| own.then(*later))));
            }
            self.of_newer = None;
        }
    }

    pub fn summary(&self) -> Option<Summary> {
        join(self.older.last().map(|(_, all)| *all), self.of_newer)
    }
}

pub(super) fn join(earlier: Option<Summary>, later: Option<Summary>) -> Option<Summary> {
    earlier.into_iter().chain(later).reduce(Summary::then)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_summarises_exactly_the_values_that_are_not_forgotten() {
        let (mut window, mut all) = (Window::default(), Vec::new());
        for at in (0..500u64).filter(|at| at % 97 < 60 && at % 5 != 0) {
            let (value, start) = ((at * 37 % 101) as f64, at.saturating_sub(12));
            window.push(at, value);
            window.forget_before(start);
            all.push((at, Summary::of(value)));
            let kept = all.iter().filter(|(at, _)| *at >= start).map(|(_, value)| *value);
            assert_eq!(window.summary(), kept.reduce(Summary::then));
            assert!(window.older.len() + window.newer.len() <= 13);
        }
    }
}
