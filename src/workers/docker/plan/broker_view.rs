//! What the broker's list of consumers says about each container.

use super::member::{Member, Phase};
use crate::model::Consumer;

pub struct BrokerView<'a> {
    consumers: Option<&'a [Consumer]>,
    pool_is_idle: bool,
    /// False with host networking or NAT, where no consumer has a container's address.
    by_address: bool,
    /// Without addresses: whether there are still as many consumers as if no worker had left.
    all_subscribed: Option<bool>,
}

impl<'a> BrokerView<'a> {
    /// `consumers_each` is brought up to date whenever no worker is leaving.
    pub fn new(
        consumers: Option<&'a [Consumer]>,
        pool_is_idle: bool,
        members: &[Member],
        consumers_each: &mut Option<f64>,
    ) -> Self {
        let running = members.iter().filter(|member| member.phase == Phase::Running);
        let (containers, count) = (running.clone().count() as f64, consumers.map(<[_]>::len));
        if containers > 0.0 && running.clone().all(Member::is_active) {
            let each = count.map(|count| (count as f64 / containers).max(1.0));
            *consumers_each = each.or(*consumers_each);
        }
        let all_subscribed =
            count.map(|count| count as f64 >= (consumers_each.unwrap_or(1.0) * containers).round());
        let mut view = Self { consumers, pool_is_idle, by_address: false, all_subscribed };
        view.by_address = running.into_iter().any(|member| view.has_consumer(member));
        view
    }

    pub fn has_consumer(&self, member: &Member) -> bool {
        self.consumers_of(member).next().is_some()
    }

    pub fn subscribed(&self, member: &Member) -> Option<bool> {
        if self.by_address { Some(self.has_consumer(member)) } else { self.all_subscribed }
    }

    pub fn idle(&self, member: &Member) -> bool {
        self.pool_is_idle
            || (self.has_consumer(member)
                && self.consumers_of(member).all(|consumer| consumer.unacked == Some(0)))
    }

    fn consumers_of(&self, member: &Member) -> impl Iterator<Item = &Consumer> {
        let all = self.consumers.into_iter().flatten();
        all.filter(|consumer| member.addresses.contains(&consumer.address.to_canonical()))
    }
}
