package main

import (
	"encoding/pem"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"go.etcd.io/etcd/client/pkg/v3/tlsutil"
	"go.etcd.io/etcd/server/v3/etcdmain"
)

func newEtcdCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "etcd [etcd's flags]",
		Short: "Run an etcd server",
		Long: `Run etcd itself, with etcd's flags and ETCD_* variables, so that one binary or
image is enough for a job on several hosts. Point the ranks at it with
RANKMESH_ETCD.

etcd reads its trusted authorities only when it starts, so this command starts
it again, in the same process, when one of those files changes.

With RANKMESH_ETCD_REJOIN=true, a member that has no data takes its own place
anew in the cluster at RANKMESH_ETCD, if that is running.`,
		Example: `  rankmesh etcd --data-dir /var/lib/etcd --auto-compaction-retention 1h \
    --listen-client-urls http://10.0.0.5:2379 --advertise-client-urls http://10.0.0.5:2379`,
		DisableFlagParsing: true,
		RunE: func(cmd *cobra.Command, args []string) error {
			if slices.Contains(args, "--help") || slices.Contains(args, "-h") {
				fmt.Fprintf(cmd.OutOrStdout(), "%s\n\nExamples:\n%s\n\n", cmd.Long, cmd.Example)
			}
			args, err := rejoin(cmd.Context(), cmd.ErrOrStderr(), args)
			if err != nil {
				return err
			}
			go restartOnNewAuthority(cmd.ErrOrStderr(), os.Args, authorityFiles(args))
			// etcd's gateway and grpc-proxy subcommands read os.Args, not the argument.
			os.Args = append([]string{"etcd"}, args...)
			etcdmain.Main(os.Args)
			return nil
		},
	}
}

// etcdFlag returns the value of one of etcd's flags, or of its variable.
func etcdFlag(args []string, flag string) string {
	found := os.Getenv("ETCD_" + strings.ToUpper(strings.ReplaceAll(flag, "-", "_")))
	for i, arg := range args {
		switch name, value, joined := strings.Cut(arg, "="); {
		case name != "-"+flag && name != "--"+flag:
		case joined:
			found = value
		case i+1 < len(args):
			found = args[i+1]
		}
	}
	return found
}

// authorityFiles returns the files of trusted authorities that etcd's
// arguments or variables name.
func authorityFiles(args []string) (paths []string) {
	for _, flag := range []string{"trusted-ca-file", "peer-trusted-ca-file"} {
		if path := etcdFlag(args, flag); path != "" {
			paths = append(paths, path)
		}
	}
	return paths
}

// restartOnNewAuthority replaces the process with argv once the files have
// changed. To etcd that is a crash, which loses nothing that it acknowledged.
func restartOnNewAuthority(log io.Writer, argv, paths []string) {
	if len(paths) == 0 {
		return
	}
	loaded := readAuthorities(paths)
	previous := loaded
	for range time.Tick(time.Second) {
		now := readAuthorities(paths)
		// Two equal readings, so that a file that is being written is not taken.
		if now != loaded && now == previous && now != "" {
			fmt.Fprintln(log, "rankmesh: restarting etcd, since its trusted authorities have changed")
			self, err := os.Executable()
			if err == nil {
				err = syscall.Exec(self, argv, os.Environ())
			}
			fmt.Fprintln(log, "rankmesh: restart etcd yourself:", err)
			loaded = now
		}
		previous = now
	}
}

// readAuthorities returns the files' text, or nothing if one is of no use to etcd.
func readAuthorities(paths []string) string {
	var all strings.Builder
	for _, path := range paths {
		text, err := os.ReadFile(path)
		if block, _ := pem.Decode(text); err != nil || block == nil {
			return ""
		}
		if _, err := tlsutil.NewCertPool([]string{path}); err != nil {
			return ""
		}
		all.Write(text)
	}
	return all.String()
}
