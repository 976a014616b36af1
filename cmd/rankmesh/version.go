package main

import (
	"fmt"
	"runtime"
	"runtime/debug"

	"github.com/spf13/cobra"
)

// release is set by `make dist`, with the linker's -X flag.
var release string

func version() string {
	if release != "" {
		return release
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}

func newVersionCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "version",
		Short:   "Print the versions of rankmesh, Go, gRPC and etcd",
		Example: "  rankmesh version",
		Args:    cobra.NoArgs,
		Run: func(cmd *cobra.Command, _ []string) {
			out := cmd.OutOrStdout()
			fmt.Fprintln(out, "rankmesh", version())
			fmt.Fprintf(out, "go       %s %s/%s\n", runtime.Version(), runtime.GOOS, runtime.GOARCH)
			info, ok := debug.ReadBuildInfo()
			if !ok {
				return
			}
			names := map[string]string{"google.golang.org/grpc": "grpc", "go.etcd.io/etcd/server/v3": "etcd"}
			for _, dep := range info.Deps {
				if name, ok := names[dep.Path]; ok {
					fmt.Fprintf(out, "%-8s %s\n", name, dep.Version)
				}
			}
		},
	}
}
