//! The names of a family of models.

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Family {
    /// Logs and messages call the family this.
    pub name: &'static str,
    /// The value of `model_type` in config.json.
    pub model_type: &'static str,
    /// The first entry of `architectures` in config.json.
    pub architecture: &'static str,
}
