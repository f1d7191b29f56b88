"""What `gradtap report` says and draws of gradient logs. All but `review` needs the `report` extra."""
