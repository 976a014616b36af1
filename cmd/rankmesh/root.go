package main

import "github.com/spf13/cobra"

func newRootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "rankmesh",
		Short: "MPI's collectives for Go programs, over etcd and gRPC",
		Example: `  rankmesh run -n 4 -- ./train
  rankmesh run -n 2 -- rankmesh bench --op allreduce`,
		Version:       version(),
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	root.SetVersionTemplate("rankmesh {{.Version}}\n")
	root.AddCommand(
		newRunCommand(),
		newCleanerCommand(),
		newCheckCommand(),
		newCheckpointCommand(),
		newCleanupCommand(),
		newEtcdCommand(),
		newBenchCommand(),
		newStatusCommand(),
		newTraceCommand(),
		newEvictCommand(),
		newAlgosCommand(),
		newExplainCommand(),
		newServeCommand(),
		newVersionCommand(),
	)
	return root
}

// addBuiltins adds cobra's own commands early, to give them examples.
// They keep the writer that root has at this time.
func addBuiltins(root *cobra.Command) {
	examples := map[string]string{
		"help":       "  rankmesh help run",
		"completion": "  source <(rankmesh completion bash)",
		"bash":       "  rankmesh completion bash > /etc/bash_completion.d/rankmesh",
		"zsh":        `  rankmesh completion zsh > "${fpath[1]}/_rankmesh"`,
		"fish":       "  rankmesh completion fish > ~/.config/fish/completions/rankmesh.fish",
		"powershell": "  rankmesh completion powershell | Out-String | Invoke-Expression",
	}
	root.InitDefaultHelpCmd()
	root.InitDefaultCompletionCmd()
	eachCommand(root, func(c *cobra.Command) {
		if example, ok := examples[c.Name()]; ok {
			c.Example = example
		}
	})
}

func eachCommand(c *cobra.Command, visit func(*cobra.Command)) {
	visit(c)
	for _, sub := range c.Commands() {
		eachCommand(sub, visit)
	}
}
