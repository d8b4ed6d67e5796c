//! The benchmark's generated scenarios are seeded, so their costs are exact and no timing test.

#[path = "../benches/suite/scenario.rs"]
mod scenario;

use std::path::Path;

use scenario::{Scenario, read_csv};

#[test]
fn the_generated_scenarios_keep_their_sla_and_get_no_dearer() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("benches/suite/generated");
    let suite: Vec<Scenario> = read_csv(&folder.join("suite.csv")).unwrap();
    let recorded: Vec<(String, f64)> = read_csv(&folder.join("costs.csv")).unwrap();
    assert_eq!(suite.len(), recorded.len());
    for (scenario, (name, cost)) in suite.iter().zip(recorded) {
        assert_eq!(scenario.name, name);
        let run = scenario.draw(&folder, 1).unwrap().queuepace();
        assert!(
            scenario.counts(&run),
            "{name}: {} late, life {}",
            run.late_share(),
            run.mean_worker_lifetime()
        );
        assert!(run.cost() <= 1.05 * cost, "{name} costs {:.3}; costs.csv has {cost}", run.cost());
    }
}
