//! What a program uses: models, sessions and engines. It only joins the parts below it.

mod cancel;
mod drafter;
mod engine;
mod generate;
mod inspection;
mod loader;
mod model;
mod session;
mod tune;

pub use cancel::Canceller;
pub use engine::{Engine, EngineOptions};
pub use generate::Generation;
pub use inspection::{Inspection, TypeTotal};
pub use model::{Model, ModelFile, ModelInfo};
pub use session::Session;
pub use tune::{SplitTrial, tune_split};
