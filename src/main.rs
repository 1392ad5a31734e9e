fn main() -> std::process::ExitCode {
    cni_installer::main()
}
