//! Queue name patterns, in which `*` stands for any text.

pub fn is_pattern(queue: &str) -> bool {
    queue.contains('*')
}

pub fn matches_pattern(pattern: &str, queue: &str) -> bool {
    let Some((start, pattern)) = pattern.split_once('*') else { return pattern == queue };
    let (middle, end) = pattern.rsplit_once('*').unwrap_or(("", pattern));
    let Some(rest) = queue.strip_prefix(start).and_then(|rest| rest.strip_suffix(end)) else {
        return false;
    };
    middle.split('*').try_fold(rest, |rest, part| Some(rest.split_once(part)?.1)).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stands_for_any_text_and_nothing_else_is_special() {
        for (pattern, queue) in [("a.*", "a."), ("a.*", "a.b.c"), ("*", "x"), ("a*b*c", "abxbc")] {
            assert!(matches_pattern(pattern, queue), "{pattern} {queue}");
        }
        for (pattern, queue) in [("a.*", "ab"), ("a*a", "a"), ("a*b*c", "acb"), ("[a]*", "a")] {
            assert!(!matches_pattern(pattern, queue), "{pattern} {queue}");
        }
    }
}
