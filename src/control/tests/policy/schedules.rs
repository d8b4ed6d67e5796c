use super::*;

fn scheduled(keys: &str) -> Policy {
    policy(&format!("profile = [{{ name = 'on', min = 5, {keys} }}]")).unwrap()
}

#[test]
fn a_jump_of_the_clock_either_way_is_followed_at_once() {
    let mut bench = Bench::new(scheduled("from = '08:00', to = '18:00'"), 0);
    for (time, profile) in
        [("08:30", "on"), ("07:30", "default"), ("17:30", "on"), ("18:30", "default")]
    {
        bench.now.wall = wall(&format!("2027-01-04 {time}"));
        assert_eq!(&*bench.tick().profile, profile, "{time}");
    }
}

#[test]
fn a_minimum_is_started_early_by_the_measured_start_up_time() {
    for (first, lead) in [(None, 65), (Some(1.0), 12), (Some(100.0), 210)] {
        let mut bench = Bench::new(scheduled("from = '13:00', to = '14:00'"), 0);
        bench.metrics.startup =
            first.map(|first| StartupTime { first, per_additional_worker: 0.0 });
        assert_eq!(bench.run(3600 - lead).desired, 0);
        assert_eq!(reasons(&bench.tick()), "profile `on` is about to begin, with a minimum of 5");
        // Those starts are timed, which must not send the workers away again.
        bench.metrics.startup = Some(StartupTime { first: 0.1, per_additional_worker: 0.0 });
        assert!((1..3600 + lead).all(|_| bench.tick().desired == 5));
        assert_eq!(bench.tick().desired, 0);
    }
}
