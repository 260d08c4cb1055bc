//! The one error type of the crate.

use std::io;

use crate::units::Size;

/// The result of anything here that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. Each message names the file, tensor, device or setting, and the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say what the fields hold")]
pub enum Error {
    /// The operating system refused to read or write a file.
    #[error("{file}: {cause}")]
    #[non_exhaustive]
    Io { file: String, cause: io::Error },

    /// The model is damaged, or is not a model.
    #[error("{file}: {problem}")]
    #[non_exhaustive]
    InvalidModel { file: String, problem: String },

    /// The model is sound, but needs something that vkinfer lacks.
    #[error("{file}: {problem}")]
    #[non_exhaustive]
    Unsupported { file: String, problem: String },

    /// A download from the Hugging Face hub failed.
    #[error("cannot download {repository}: {problem}")]
    #[non_exhaustive]
    Download { repository: String, problem: String },

    /// There is no Vulkan loader, driver or usable device, or none was selected.
    #[error("no Vulkan GPU: {reason}")]
    #[non_exhaustive]
    NoGpu { reason: String },

    /// A list of devices has an unknown, unusable or repeated entry.
    #[error("{setting}: {problem}. The choices are:\n{choices}")]
    #[non_exhaustive]
    DeviceSelection { setting: String, problem: String, choices: String },

    /// The plan found no placement within the memory budgets. Nothing was uploaded.
    #[error("the model does not fit: {problem}")]
    #[non_exhaustive]
    DoesNotFit { problem: String },

    /// The operating system refused an allocation.
    #[error("cannot allocate {} of host memory ({cause}); close other programs or use a smaller model", Size(*bytes))]
    #[non_exhaustive]
    OutOfHostMemory { bytes: usize, cause: io::Error },

    /// A device refused an allocation.
    #[error("{device} ran out of memory while {action}; lower the VRAM budget, the context size or the batch size")]
    #[non_exhaustive]
    OutOfDeviceMemory { device: String, action: String },

    /// A device will not import some host memory. Loading takes this as a cue to copy instead.
    #[error("{device} does not import this host memory: {reason}")]
    #[non_exhaustive]
    ImportRefused { device: String, reason: String },

    /// A device was reset or removed.
    #[error("{device} was lost while {action}; load the model again, and check the system log if this repeats")]
    #[non_exhaustive]
    DeviceLost { device: String, action: String },

    /// Any other failure of a driver.
    #[error("{device} failed while {action}: {reason}; update its driver or choose another device")]
    #[non_exhaustive]
    Driver { device: String, action: String, reason: String },

    /// The session has no room for more tokens.
    #[error("{needed} tokens do not fit a context of {context}; raise the context size or shorten the text")]
    #[non_exhaustive]
    ContextFull { needed: usize, context: usize },

    /// The model produced NaN or infinity.
    #[error("the logits are not finite; the self-check tells a faulty driver from a damaged model")]
    #[non_exhaustive]
    NonFiniteLogits {},

    /// An argument is out of range, or arguments contradict each other.
    #[error("{problem}")]
    #[non_exhaustive]
    InvalidInput { problem: String },

    /// The caller asked to stop.
    #[error("cancelled")]
    Cancelled,
}

impl Error {
    /// What a [`Backend`](crate::backend::Backend) returns for host memory that it will not import.
    pub fn import_refused(device: &str, reason: impl ToString) -> Self {
        Self::ImportRefused { device: device.to_owned(), reason: reason.to_string() }
    }

    /// What a [`Backend`](crate::backend::Backend) returns when its device has no room.
    pub fn out_of_device_memory(device: &str, action: impl ToString) -> Self {
        Self::OutOfDeviceMemory { device: device.to_owned(), action: action.to_string() }
    }

    /// What a [`Backend`](crate::backend::Backend) returns when its device is gone.
    pub fn device_lost(device: &str, action: impl ToString) -> Self {
        Self::DeviceLost { device: device.to_owned(), action: action.to_string() }
    }

    /// What a [`Backend`](crate::backend::Backend) returns for any other failure, such as an operation
    /// that it lacks.
    pub fn driver(device: &str, action: impl ToString, reason: impl ToString) -> Self {
        Self::Driver { device: device.to_owned(), action: action.to_string(), reason: reason.to_string() }
    }

    pub(crate) fn io(file: impl ToString, cause: io::Error) -> Self {
        Self::Io { file: file.to_string(), cause }
    }

    pub(crate) fn invalid_input(problem: impl ToString) -> Self {
        Self::InvalidInput { problem: problem.to_string() }
    }

    pub(crate) fn does_not_fit(problem: String) -> Self {
        Self::DoesNotFit { problem }
    }

    pub(crate) fn invalid_model(file: impl ToString, problem: impl ToString) -> Self {
        Self::InvalidModel { file: file.to_string(), problem: problem.to_string() }
    }

    pub(crate) fn unsupported(file: impl ToString, problem: impl ToString) -> Self {
        Self::Unsupported { file: file.to_string(), problem: problem.to_string() }
    }
}

/// Returns [`Error::InvalidInput`] unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::invalid_input(format!($($message)+)));
        }
    }};
}
pub(crate) use require;
