package main

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/rankmesh/rankmesh/cmd/rankmesh/internal/timeline"
	"github.com/rankmesh/rankmesh/internal/recorder"
)

func newTraceCommand() *cobra.Command {
	f := statusFlags{events: recorder.Capacity, measureClocks: true}
	var out, dir string
	cmd := &cobra.Command{
		Use:   "trace --out FILE [ADDRESS]",
		Short: "Put every rank's latest calls on one time line",
		Long: `Write every rank's latest calls, steps, checkpoints and changes of membership
as one Chrome trace, with their clocks aligned. https://ui.perfetto.dev opens it.

A running job is found as the status command finds it. With --from, the records
are those that the ranks wrote to RANKMESH_RECORD_DIR when an epoch failed.`,
		Example: `  rankmesh trace --out trace.json
  rankmesh trace --out trace.json --etcd 127.0.0.1:2379 --job train
  rankmesh trace --out trace.json --from /data/records`,
		Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			var ranks []timeline.Rank
			var skipped []string
			var err error
			switch {
			case out == "":
				return usageError{errors.New("give --out FILE, or --out - for standard output")}
			case dir == "":
				ranks, skipped, err = f.records(cmd, strings.Join(args, ""))
			case len(args) > 0 || f.etcd != "" || f.prefix != "":
				return usageError{errors.New("give either --from, or a running job")}
			default:
				ranks, skipped, err = timeline.ReadDir(dir, f.job)
			}
			if err != nil {
				return err
			}
			for _, reason := range skipped {
				fmt.Fprintln(cmd.ErrOrStderr(), "left out", reason)
			}
			switch {
			case len(ranks) == 0 && dir != "":
				return fmt.Errorf("%q holds no record of the job; ranks write *.record.json to RANKMESH_RECORD_DIR when an epoch fails", dir)
			case len(ranks) == 0:
				return errors.New("no rank gave a record; `rankmesh status` says why, and --from reads those of a job that has failed")
			}
			return writeTrace(cmd, out, ranks)
		},
	}
	f.addJobFlags(cmd.Flags(), "10s")
	cmd.Flags().StringVarP(&out, "out", "o", "", "the `FILE` to write, or - for standard output")
	cmd.Flags().StringVar(&dir, "from", "", "read the records in `DIR` instead of asking the ranks")
	return cmd
}

func (f *statusFlags) records(cmd *cobra.Command, address string) (ranks []timeline.Rank, skipped []string, err error) {
	look, err := f.source(address)
	if err != nil {
		return nil, nil, usageError{err}
	}
	report, err := look(cmd.Context())
	if err != nil {
		return nil, nil, err
	}
	for _, k := range report.Ranks {
		if k.Record != nil {
			ranks = append(ranks, timeline.Rank{Record: k.Record, Offset: k.ClockOffset})
		}
	}
	return ranks, report.WithoutRecord(), nil
}

func writeTrace(cmd *cobra.Command, path string, ranks []timeline.Rank) error {
	if path == "-" {
		return timeline.Write(cmd.OutOrStdout(), ranks)
	}
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	if err := errors.Join(timeline.Write(file, ranks), file.Close()); err != nil {
		return err
	}
	_, err = fmt.Fprintf(cmd.OutOrStdout(), "wrote %s, for https://ui.perfetto.dev; ranks: %d\n", path, len(ranks))
	return err
}
