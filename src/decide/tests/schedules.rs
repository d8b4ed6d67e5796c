use chrono::TimeDelta;

use super::{calendar::Stretch, *};

fn scheduled(keys: &str) -> Policy {
    policy(&format!("profile = [{{ name = 'on', min = 5, {keys} }}]")).unwrap()
}

#[test]
fn a_profile_is_in_force_by_the_clock_on_its_own_wall() {
    // In 2027 Prague skips 02:00 to 03:00 on 28 March, and repeats it on 31 October.
    for (keys, day, expected) in [
        ("from = '08:00', to = '18:00'", "2027-03-27", "07:00-17:00 06:00-16:00"),
        ("days = 'sat', from = '22:00', to = '06:00'", "2027-03-27", "21:00-04:00"),
        ("days = 'sat', from = '22:00', to = '06:00'", "2027-10-30", "20:00-05:00"),
        ("days = 'sun', from = '02:30', to = '04:00'", "2027-03-27", "01:00-02:00"),
        ("days = 'sun', from = '02:15', to = '02:45'", "2027-03-27", ""),
        ("days = 'sun', from = '02:30', to = '03:00'", "2027-10-30", "00:30-02:00"),
        ("days = 'sun', from = '01:00', to = '02:30'", "2027-10-30", "23:00-00:30"),
        ("days = 'Sat-Sun'", "2027-10-29 12:00", "22:00-12:00"),
        ("days = ['fri-mon'], from = '9:00', to = '24:00'", "2027-01-04", "08:00-23:00"),
        ("cron = '0 6 L * *', until = '30 7 * * *'", "2027-02-27", "05:00-06:30"),
        ("start = 2027-01-04T10:00:00, end = '2027-01-04 12:00Z'", "2027-01-04", "09:00-12:00"),
    ] {
        let policy = scheduled(&format!("timezone = 'europe/prague', {keys}"));
        let mut calendar = Calendar::default();
        let quarters = (0..48 * 4).map(|quarter| wall(day) + TimeDelta::minutes(15 * quarter));
        let on = quarters.filter(|now| {
            let cached = calendar.at(&policy, *now, || 0.0).0;
            assert_eq!(cached, Stretch::at(&policy, *now).profile(&policy), "{keys} at {now}");
            cached.min == 5
        });
        let spells = on.map(|now| (now, now + TimeDelta::minutes(15)));
        let spells = spells.coalesce(|a, b| if a.1 == b.0 { Ok((a.0, b.1)) } else { Err((a, b)) });
        let mut spells =
            spells.map(|(from, to)| format!("{}-{}", from.format("%R"), to.format("%R")));
        assert_eq!(spells.join(" "), expected, "{keys}");
    }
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
        bench.metrics.startup = first.map(|first| Startup { first, each_more: 0.0 });
        assert_eq!(bench.run(3600 - lead).desired, 0);
        assert_eq!(reasons(&bench.tick()), "profile `on` is about to begin, with a minimum of 5");
        // Those starts are timed, which must not send the workers away again.
        bench.metrics.startup = Some(Startup { first: 0.1, each_more: 0.0 });
        assert!((1..3600 + lead).all(|_| bench.tick().desired == 5));
        assert_eq!(bench.tick().desired, 0);
    }
}
