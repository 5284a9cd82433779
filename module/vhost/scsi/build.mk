module/vhost/scsi.uses := scsi
