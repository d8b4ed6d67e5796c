//! Worked examples of AWS's and Azure's rules, as one table.
//!
//! A run such as `10: cpu=60 -> 11; cpu=70 -> 14` starts with 10 workers. Each of its moves sets
//! values, and waits for the count to change; with `for 60s` it goes on for just that long.
//! `at TIME` sets the clock, and `slowly` keeps new workers from coming up. After the arrow stands
//! the count, or else words of the reasons. A run of one move is also put to `what_if`.

use super::*;

fn table() -> Vec<(&'static str, String, &'static [&'static str])> {
    let track =
        |metric: &str, more: &str| format!("[[pools.p.track]]\nmetric = '{metric}'\n{more}\n");
    let cpu_50 = track("cpu", "target = 50");
    let cpu_50_out_only = track("cpu", "target = 50\nscale_in = false");
    // `> 70: +1, < 30: -1` is a rule of two steps.
    let rule = |metric: &str, steps: &str| {
        let steps = steps.split(", ").map(|step| step.split_once(": ").unwrap());
        let mut steps = steps.map(|(when, by)| format!("{{ when = '{when}', change = '{by}' }}"));
        format!("[[pools.p.step]]\nmetric = '{metric}'\nsteps = [{}]\n", steps.join(", "))
    };
    let rules = |metric: &str, steps: &str| steps.split(", ").map(|s| rule(metric, s)).join("");
    let percent_steps = rule("cpu", ">= 60: +10%, >= 70: +30%, <= 40: -10%, <= 30: -30%");
    let queue_and_cpu =
        rules("backlog", "> 10: +1, == 0: -1") + &rules("cpu", "> 70: +1, < 50: -1");
    let stages = |statistic: &str, aggregate: &str| {
        rule("cpu", "> 999: +1")
            + &format!(
                "grain = '1s'\nwindow = '5s'\nstatistic = '{statistic}'\naggregate = '{aggregate}'"
            )
    };
    macro_rules! five_grains {
        ($shown:literal) => {
            &[concat!(
                "2: cpu=10,30 for 1s -> 2; cpu=40,60 for 1s -> 2; cpu=20,20 for 1s -> 2; ",
                "cpu=70,90 for 1s -> 2; cpu=30,30 for 2s -> cpu is ",
                $shown
            )]
        };
    }
    let profile =
        |name: &str, keys: &str| format!("[[pools.p.profile]]\nname = '{name}'\n{keys}\n");
    let pacific =
        "start = '2017-12-26 00:00'\nend = '2017-12-26 23:59'\ntimezone = 'America/Los_Angeles'";

    #[rustfmt::skip]
    let table: Vec<(_, _, &[&str])> = vec![
        ("1 the average of the workers is tracked", cpu_50.clone(), &["2: cpu=60,40 -> 2"]),
        ("2 tracking rounds up both ways", cpu_50.clone(), &["3: cpu=75 -> 5", "6: cpu=37.5 -> 5"]),
        ("3 tracking without scale-in", cpu_50_out_only.clone(), &["4: cpu=10 -> 4", "4: cpu=100 -> 8"]),
        ("4 of two targets the one with more workers wins", cpu_50.clone() + &track("memory", "target = 50"),
            &["10: cpu=60 memory=30 -> 12", "10: cpu=50 memory=30 -> 10", "10: cpu=40 memory=30 -> 8"]),
        ("5 zero is a value, and no data is none", cpu_50.clone(), &["3: cpu=0 -> 0", "3: -> 3", "3: -> has no data"]),
        ("6 backlog per worker", track("backlog_per_worker", "target = 100"),
            &["10: backlog=1500 -> 15", "0: backlog=1500 -> 15"]),
        ("7 the edges of steps", percent_steps.clone(),
            &["10: cpu=59.9 -> 10", "10: cpu=60 -> 11", "10: cpu=69.9 -> 11", "10: cpu=70 -> 13",
              "10: cpu=40.1 -> 10", "10: cpu=40 -> 9", "10: cpu=30.1 -> 9", "10: cpu=30 -> 7"]),
        ("8 steps one after another", percent_steps.clone(), &["10: cpu=60 -> 11; cpu=70 -> 14; cpu=40 -> 13; cpu=30 -> 10"]),
        ("9 a warming worker counts towards a step", percent_steps.clone(),
            &["10: slowly cpu=60 -> 11; slowly cpu=62 for 30s -> 11; slowly cpu=70 -> 13"]),
        ("10 no scale-in while a worker warms", percent_steps, &["10: slowly cpu=60 -> 11; slowly cpu=20 for 100s -> 11"]),
        ("11 by a number, to a count, by a percentage", rule("cpu", "== 1: +5, == 2: =5, == 3: +10%"),
            &["3: cpu=1 -> 8", "3: cpu=2 -> 5", "10: cpu=3 -> 11"]),
        ("12 percentages round towards zero, but move one", rule("cpu", "== 1: +10%, == 2: +1%, == 3: -1%, == 4: -23%"),
            &["127: cpu=1 -> 139", "67: cpu=2 -> 68", "58: cpu=3 -> 57", "29: cpu=4 -> 23", "0: cpu=1 for 11s -> 1"]),
        ("13 the least change", rule("cpu", "> 50: +25%") + "min_change = 2", &["4: cpu=60 -> 6"]),
        ("14 a repeated condition is refused", rule("cpu", "> 50: +1, > 50%: +2"), &["the same condition"]),
        ("15 steps that overlap are refused", rule("cpu", "> 50: +1, < 60: -1"), &["contradict each other"]),
        ("15 so is a step that undoes a milder one", rule("cpu", "> 50: +1, > 60: -1"), &["contradict each other"]),
        ("16 a cooldown holds only its own rule", rule("cpu", "> 50: +2") + "cooldown = '300s'\n" + &rule("memory", "> 50: +1"),
            &["2: cpu=60 memory=1 -> 4; cpu=60 memory=1 for 299s -> 4; cpu=60 memory=1 for 1s -> 6",
              "2: cpu=60 memory=1 -> 4; cpu=60 memory=1 for 49s -> 4; cpu=60 memory=60 for 11s -> 5"]),
        ("17 max and min cut a step short", "min = 2\nmax = 3\n".to_owned() + &rule("backlog", "> 9: +3, < 1: -2"),
            &["2: backlog=10 -> 3", "3: backlog=0 -> 2"]),
        // Which containers make up these two counts is tested with the engine's plan.
        ("18 weighted capacity is asked for up to max", "max = 12\ndocker.sizes = [{ weight = 1 }, { weight = 4 }, { weight = 6 }]\n".to_owned()
            + &rule("backlog", "> 9: +5"), &["10: backlog=10 -> 12"]),
        ("19 a step counts in units of weight", "docker.sizes = [{ weight = 4 }]\n".to_owned() + &rule("backlog", "< 1: -1"),
            &["30: backlog=0 -> 29"]),
        ("20 the larger step out wins", rule("cpu", "> 50: +1") + &rule("backlog", "> 9: +2"), &["4: cpu=60 backlog=10 -> 6"]),
        ("21 the smaller step in wins", rules("backlog", "< 5: -3, < 5: -25%"), &["8: backlog=0 -> 6"]),
        ("22 tracking must agree to a step in", cpu_50 + &rule("backlog", "< 5: -1"), &["10: cpu=50 backlog=0 -> 10"]),
        ("22 unless it never scales in", cpu_50_out_only + &rule("backlog", "< 5: -1"), &["10: cpu=40 backlog=0 -> 9"]),
        ("23 average of averages", stages("average", "average"), five_grains!("40%")),
        ("23 min of averages", stages("average", "min"), five_grains!("20%")),
        ("23 max of averages", stages("average", "max"), five_grains!("80%")),
        ("23 total of averages", stages("average", "total"), five_grains!("200%")),
        ("23 last of averages", stages("average", "last"), five_grains!("30%")),
        ("23 count of grains", stages("average", "count"), five_grains!("5,")),
        ("23 average of maximums", stages("max", "average"), five_grains!("46%")),
        ("24 three operators fire at the threshold", rules("cpu", ">= 70: +1"), &["1: cpu=70 -> 2", "1: cpu=69 -> 1"]),
        ("24 at most", rules("cpu", "<= 70: +1"), &["1: cpu=70 -> 2", "1: cpu=71 -> 1"]),
        ("24 equal", rules("cpu", "== 70: +1"), &["1: cpu=70 -> 2", "1: cpu=71 -> 1"]),
        ("24 and three do not", rules("cpu", "> 70: +1, < 70: +2, != 70: +1"), &["1: cpu=70 -> 1", "1: cpu=71 -> 2", "1: cpu=69 -> 3"]),
        ("25 thresholds per worker", rules("backlog_per_worker", ">= 50: +1, <= 10: -1"),
            &["2: backlog=50 -> 2", "2: backlog=100 -> 3", "3: backlog=150 -> 4", "3: backlog=30 -> 2"]),
        ("26 any rule scales out, and all must scale in", queue_and_cpu.clone(),
            &["4: backlog=11 cpu=20 -> 5", "4: backlog=0 cpu=71 -> 5", "4: backlog=11 cpu=71 -> 5",
              "4: backlog=0 cpu=60 -> 4", "4: backlog=3 cpu=45 -> 4", "4: backlog=0 cpu=45 -> 3"]),
        ("26 or one, if the profile says so", "scale_in_when = 'any'\n".to_owned() + &queue_and_cpu,
            &["4: backlog=3 cpu=45 -> 3", "4: backlog=0 cpu=60 -> 4", "9: backlog=0 cpu=60 -> 8", "4: backlog=0 -> 4"]),
        ("27 a scale-in that would flap is skipped", queue_and_cpu, &["2: backlog=0 cpu=45 -> 2", "2: backlog=0 cpu=45 -> cpu would be 90%"]),
        ("28 a cooldown counts from any change", rule("cpu", "> 70: +1") + "cooldown = '5m'\n" + &rule("cpu", "< 50: -1") + "cooldown = '5m'",
            &["4: cpu=71 -> 5; cpu=30 for 240s -> 5; cpu=30 for 60s -> 4"]),
        ("29 the most workers win", rules("backlog", "== 1: +3, == 1: +5, == 2: +3, == 2: +15%"), &["10: backlog=1 -> 15", "10: backlog=2 -> 13"]),
        ("29 also on the way in, and out beats in", rules("backlog", "< 5: -50%, < 5: -3, == 2: +1"), &["10: backlog=1 -> 7", "10: backlog=2 -> 11"]),
        ("30 the projection decides", rules("cpu", ">= 80: +1, <= 60: -1"), &["2: cpu=85 -> 3", "3: cpu=60 -> 3", "3: cpu=50 -> 2"]),
        ("31 two workers stay two", rules("cpu", "> 50: +1, < 30: -1"), &["1: cpu=56 -> 2", "2: cpu=28 -> 2", "2: cpu=25 -> 1"]),
        ("32 one threshold for both ways", rules("backlog_per_worker", ">= 600: +1, < 600: -1"), &["2: backlog=1250 -> 3; backlog=1250 -> 3"]),
        ("32 thresholds apart", rules("backlog_per_worker", ">= 600: +1, < 400: -1"), &["3: backlog=1250 -> 3", "3: backlog=1180 -> 2"]),
        ("33 a scale-in stops short of flapping", rules("backlog_per_worker", ">= 200: +20, <= 50: -10") + &rule("cpu", "> 70: +20"),
            &["30: backlog=3000 cpu=65 -> 30", "30: backlog=1500 cpu=65 -> 28"]),
        ("34 without data the count rises to the default", "default = 3\n".to_owned() + &rule("cpu", "< 9: -1"), &["1: -> 3", "5: -> 5"]),
        ("35 a count set by hand is brought within bounds", "min = 3\nmax = 6\n".to_owned() + &rule("cpu", "> 70: +1"),
            &["1: cpu=50 for 1s -> 3", "8: cpu=50 for 1s -> 6"]),
        ("36 dates come before recurrences, and those before the default", rule("cpu", "> 70: +1")
            + &profile("mondays", "days = 'mon'\nmin = 5")
            + &profile("sale", "start = 2027-01-11\nend = 2027-01-12\nstep = [{ metric = 'cpu', steps = [{ when = '> 90', change = '+1' }] }]"),
            &["1: at 2027-01-11T12:00 cpu=80 -> 1", "1: at 2027-01-18T12:00 cpu=80 -> 5", "1: at 2027-01-19T12:00 cpu=80 -> 2"]),
        ("37 a profile's bounds apply at once", "min = 2\nmax = 10\n".to_owned() + &rule("cpu", "> 70: +1") + &profile("monday", "days = 'mon'\nmin = 3"),
            &["2: at 2027-01-04T00:00 cpu=50 for 1s -> 3", "12: at 2027-01-05T00:00 cpu=50 for 1s -> 10"]),
        ("38 dates are in their own time zone", profile("sale", &format!("{pacific}\nmin = 1")),
            &["0: at 2017-12-26T07:58Z for 1s -> 0", "0: at 2017-12-26T08:00Z for 1s -> 1"]),
        ("39 ten on weekdays and four at weekends", "min = 4\nmax = 4\n".to_owned()
            + &profile("weekdays", "days = 'mon-fri'\ntimezone = 'Europe/Prague'\nmin = 10\nmax = 10"),
            &["10: at 2027-01-01T22:59Z for 1s -> 10", "10: at 2027-01-01T23:00Z for 1s -> 4", "4: at 2027-01-03T23:00Z for 1s -> 10"]),
        ("40 a recurrence without an end lasts until the next", profile("week", "days = 'mon'\nfrom = '04:00'\nmin = 2")
            + &profile("weekend", "days = 'sat'\nfrom = '00:01'\nmin = 3"),
            &["0: at 2027-01-04T03:59 for 1s -> 3", "0: at 2027-01-06T12:00 for 1s -> 2"]),
        ("41 a long queue that moves fast needs no more", track("critical_time_p95", "target = '60s'\nscale_in = false"),
            &["100: backlog=50000 oldest_age=500ms service_time=1ms for 3s -> 100"]),
        ("42 a short queue that is too slow does", "max = 11\n".to_owned() + &track("critical_time_p95", "target = '100ms'"),
            &["10: backlog=500 oldest_age=500ms service_time=50ms -> 11"]),
    ];
    table
}

#[test]
fn the_worked_examples_give_their_numbers() {
    let mut failures = Vec::new();
    for (name, keys, runs) in table() {
        for run in runs {
            let outcome = match (policy(&keys), run.split_once(':')) {
                (Ok(policy), Some((workers, moves))) => {
                    play(policy, workers.parse().unwrap(), moves)
                }
                (Err(Invalid(error)), None) if error.contains(run) => Ok(()),
                (policy, _) => Err(format!("{policy:?}")),
            };
            failures.extend(outcome.err().map(|failure| format!("{name}: {run}: {failure}")));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

fn play(policy: Policy, workers: u32, moves: &str) -> Result<(), String> {
    let mut bench = Bench::new(policy.clone(), workers);
    for (index, step) in moves.split(';').enumerate() {
        let (given, expected) = step.split_once("-> ").unwrap();
        let words = given.split_whitespace().collect_vec();
        let after = |word| words.iter().skip_while(|it| **it != word).nth(1);
        let seconds = after("for").map(|time| time.trim_end_matches('s').parse().unwrap());
        let check = |who: &str, decision: Decision| {
            let (count, reasons) = (decision.desired, reasons(&decision));
            let right = expected.parse().map_or(reasons.contains(expected), |n: u32| n == count);
            right.then_some(()).ok_or(format!("{who} {count} at move {index}: {reasons}"))
        };
        bench.stalled = words.contains(&"slowly");
        if index > 0 && seconds.is_none() {
            // Lets the values of the move before leave the windows.
            bench.set(&[]);
            bench.run(30);
        }
        let values = bench.set(&words);
        bench.now.wall = after("at").map_or(bench.now.wall, |time| wall(time));
        if !moves.contains(';') {
            check("what-if gives", what_if(&policy, bench.now.wall, workers, &values))?;
        }
        let before = bench.fleet.size();
        let moved =
            |bench: &mut Bench| (0..600).map(|_| bench.tick()).find(|d| d.desired != before);
        let decision = match seconds {
            Some(seconds) => bench.run(seconds),
            None => moved(&mut bench).unwrap_or_else(|| bench.tick()),
        };
        check("decided", decision)?;
    }
    Ok(())
}
