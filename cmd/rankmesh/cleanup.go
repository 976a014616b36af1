package main

import (
	"context"
	"log/slog"

	"github.com/spf13/cobra"

	"github.com/rankmesh/rankmesh/cmd/rankmesh/internal/cleanup"
)

// newCleanupCommand is what the chart's job.cleanup runs.
func newCleanupCommand() *cobra.Command {
	var c cleanup.Cleaner
	cmd := &cobra.Command{
		Use:    "clean-up-job",
		Short:  "Complete a Kubernetes Job whose run has finished, and delete its etcd",
		Hidden: true,
		Args:   cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			look, err := (&statusFlags{timeout: "3s"}).source("")
			if err != nil {
				return err
			}
			if c.API, err = cleanup.InCluster(); err != nil {
				return err
			}
			c.Logger = slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), nil))
			c.Finished = func(ctx context.Context) (bool, error) {
				report, err := look(ctx)
				return err == nil && report.Finished, err
			}
			return c.Run(cmd.Context())
		},
	}
	cmd.Flags().StringVar(&c.Namespace, "namespace", "", "the Job's namespace")
	cmd.Flags().StringVar(&c.Job, "job", "", "the Job")
	cmd.Flags().StringVar(&c.Etcd, "etcd-statefulset", "", "the StatefulSet to delete when the Job has ended")
	return cmd
}
