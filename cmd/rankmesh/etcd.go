package main

import (
	"fmt"
	"os"
	"slices"

	"github.com/spf13/cobra"
	"go.etcd.io/etcd/server/v3/etcdmain"
)

func newEtcdCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "etcd [etcd's flags]",
		Short: "Run an etcd server",
		Long: `Run etcd itself, with etcd's flags and ETCD_* variables, so that one binary or
image is enough for a job on several hosts. Point the ranks at it with
RANKMESH_ETCD.`,
		Example: `  rankmesh etcd --data-dir /var/lib/etcd --auto-compaction-retention 1h \
    --listen-client-urls http://10.0.0.5:2379 --advertise-client-urls http://10.0.0.5:2379`,
		DisableFlagParsing: true,
		Run: func(cmd *cobra.Command, args []string) {
			if slices.Contains(args, "--help") || slices.Contains(args, "-h") {
				fmt.Fprintf(cmd.OutOrStdout(), "%s\n\nExamples:\n%s\n\n", cmd.Long, cmd.Example)
			}
			// etcd's gateway and grpc-proxy subcommands read os.Args, not the argument.
			os.Args = append([]string{"etcd"}, args...)
			etcdmain.Main(os.Args)
		},
	}
}
