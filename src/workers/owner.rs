//! The setup that workers belong to.

#[derive(Clone)]
pub struct Owner {
    pub project: String,
}
