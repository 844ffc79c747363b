//! Finds CANN's shared libraries at run time. They are opened when first needed, and never closed.

use std::env;
use std::error::Error as _;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::package;

/// Where the installer puts the script that sets the library path, now and formerly.
const SET_ENV: [&str; 2] =
    ["/usr/local/Ascend/cann/set_env.sh", "/usr/local/Ascend/ascend-toolkit/set_env.sh"];

/// A family of symbols. Releases spread each over different files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Library {
    Runtime,
    Descriptors,
    Operators,
    Collectives,
    /// The fused operators of [`package`], which is no part of CANN.
    Package,
}

/// One of the files that may hold a library's symbols.
struct LibraryFile {
    /// The paths are tried in order.
    paths: Vec<PathBuf>,
    opened: OnceLock<Result<libloading::Library, String>>,
}

impl Library {
    /// The libraries that belong to CANN itself.
    pub const ALL: [Self; 4] = [Self::Runtime, Self::Descriptors, Self::Operators, Self::Collectives];

    /// Returns the file names, in the order in which they are searched.
    pub fn file_names(self) -> &'static [&'static str] {
        match self {
            Self::Runtime => &["libascendcl.so", "libacl_rt.so", "libacl_mdl.so"],
            Self::Descriptors => &["libnnopbase.so"],
            Self::Operators => &[
                "libopapi.so",
                "libopapi_math.so",
                "libopapi_nn.so",
                "libopapi_transformer.so",
                "libopapi_legacy.so",
            ],
            Self::Collectives => &["libhccl.so", "libhcomm.so"],
            Self::Package => &["libcust_opapi.so"],
        }
    }

    fn files(self) -> &'static [LibraryFile] {
        static FILES: [OnceLock<Vec<LibraryFile>>; Library::ALL.len() + 1] = [const { OnceLock::new() }; _];
        let file = if self == Self::Package { LibraryFile::in_package } else { LibraryFile::named };
        FILES[self as usize].get_or_init(|| self.file_names().iter().map(|name| file(name)).collect())
    }

    /// Returns the addresses of `names`, all from one file.
    pub(super) fn find(self, names: &[String]) -> Option<Vec<usize>> {
        self.files().iter().find_map(|file| {
            let library = file.open().ok()?;
            // SAFETY: only the address is taken here. Its type is for the caller to know.
            let address = |name: &String| unsafe { library.get::<*const ()>(name.as_str()) }.ok();
            names.iter().map(|name| address(name).map(|symbol| *symbol as usize)).collect()
        })
    }

    /// Returns the first of the library's files that loads. The error says why none does, and what to do about it.
    pub fn open(self) -> Result<&'static str, String> {
        let files = self.files();
        let names = self.file_names();
        if let Some(index) = files.iter().position(|file| file.open().is_ok()) {
            return Ok(names[index]);
        }
        let reason = files[0].open().err().unwrap_or_default();
        let package = match self {
            Self::Package => return Err(format!("cannot load {} ({reason})", names[0])),
            Self::Runtime | Self::Descriptors => "the Ascend driver and the CANN 9.1 toolkit",
            Self::Operators | Self::Collectives => "the CANN 9.1 ops package for this card",
        };
        let script = SET_ENV.into_iter().find(|path| Path::new(path).exists()).unwrap_or(SET_ENV[0]);
        Err(format!(
            "cannot load {} ({reason}); install {package} from https://www.hiascend.com, and run `source {script}` first",
            names[0],
        ))
    }
}

impl LibraryFile {
    /// The loader's own search comes first, since that is how the libraries find each other.
    fn named(name: &str) -> Self {
        let installed = env::var_os("ASCEND_HOME_PATH").map(|home| Path::new(&home).join("lib64").join(name));
        let paths = [PathBuf::from(name)].into_iter().chain(installed.filter(|path| path.exists()));
        Self { paths: paths.collect(), opened: OnceLock::new() }
    }

    fn in_package(name: &str) -> Self {
        let path = package::folder().map(|folder| folder.join("op_api/lib").join(name));
        Self { paths: path.into_iter().collect(), opened: OnceLock::new() }
    }

    fn open(&self) -> Result<&libloading::Library, &str> {
        let open = || {
            let mut reason = String::new();
            for path in &self.paths {
                // SAFETY: the vendor's libraries are made to be opened so, and are never unloaded.
                match unsafe { libloading::Library::new(path) } {
                    Ok(library) => return Ok(library),
                    Err(error) => reason = error.source().map_or(error.to_string(), ToString::to_string),
                }
            }
            Err(reason)
        };
        self.opened.get_or_init(open).as_ref().map_err(String::as_str)
    }
}
