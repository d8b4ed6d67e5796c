fn main() -> std::process::ExitCode {
    queuepace::cli::main()
}
